"""What a running plugin shows to the outside."""

import re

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
