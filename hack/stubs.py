"""Generates the gRPC stubs from protos/. With --check, fails if the committed ones differ."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

REPOSITORY = Path(__file__).resolve().parent.parent
PACKAGE = "gpu_dra/kubelet/wire"
COMMITTED = REPOSITORY / "plugin"


def generate(source_root: Path) -> None:
    protos = REPOSITORY / "protos"
    outputs = [f"--{kind}_out={source_root}" for kind in ("python", "pyi", "grpc_python")]
    # The mapping makes the stubs import each other by their package's name.
    arguments = [f"--proto_path={PACKAGE}={protos}", *outputs]
    if protoc.main(["protoc", *arguments, *map(str, sorted(protos.glob("*.proto")))]):
        sys.exit("protoc failed")


def stubs(source_root: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in (source_root / PACKAGE).glob("*_pb2*")}


def check() -> None:
    with tempfile.TemporaryDirectory() as fresh:
        generate(Path(fresh))
        if stubs(Path(fresh)) != stubs(COMMITTED):
            sys.exit("The gRPC stubs do not match protos/. Run: make stubs")
    print("The gRPC stubs are fresh.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        generate(COMMITTED)
