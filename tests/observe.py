"""What a running plugin shows to the outside."""

import re
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gpu_dra.mock.plugin import wait_for


def tainted(server):
    devices = [device for s in server.slices() for device in s["spec"]["devices"]]
    return {device["name"]: device["taints"] for device in devices if "taints" in device}


def probe(plugin, service):
    [port] = wait_for(lambda: re.findall(r'probes" port=(\d+)', plugin.log()), "the port")
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=2)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def metrics(url):
    """By name with labels, as they are written."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=10) as answer:
        lines = [line for line in answer.read().decode().splitlines() if not line.startswith("#")]
    return {name: float(value) for name, _, value in (line.rpartition(" ") for line in lines)}
