"""`nvidia-smi compute-policy`, `-c` and `-pm`, with the real one's output and exit codes."""

import getopt
import sys
from typing import Any

from .machine import Machine

_INTERVALS = ("default", "short", "medium", "long")
_MODES = {"DEFAULT": "default", "PROHIBITED": "prohibited", "EXCLUSIVE_PROCESS": "exclusiveProcess"}
_MODES |= dict(zip("023", _MODES.values(), strict=True))
_INVALID, _NOT_FOUND, _OTHER = 2, 6, 255
_STATUSES = {
    "INVALID_ARGUMENT": _INVALID,
    "NOT_SUPPORTED": 3,
    "NO_PERMISSION": 4,
    "NOT_FOUND": _NOT_FOUND,
    "DRIVER_NOT_LOADED": 9,
    "LIBRARY_NOT_FOUND": 12,
    "GPU_IS_LOST": 15,
}
_LONG = ["compute-mode=", "persistence-mode="]
_RULE = f"+{'-' * 37}+"


def main(machine: Machine, arguments: list[str]) -> int:
    is_policy = arguments[:1] == ["compute-policy"]
    short, long = ("i:l", ["list", "set-timeslice="]) if is_policy else ("i:c:", _LONG)
    arguments = ["--persistence-mode" if word == "-pm" else word for word in arguments]
    try:
        pairs, rest = getopt.gnu_getopt(arguments[is_policy:], short, ["id=", *long])
    except getopt.GetoptError as error:
        pairs, rest = [], [error.opt]
    options = {name.lstrip("-")[0]: value for name, value in pairs}
    wanted = options.pop("i", None)
    if rest or len(options) != 1:
        print("Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.")
        return _INVALID
    chosen = _choose(machine.read(), wanted)
    if not chosen:
        print("No devices were found")
        return _NOT_FOUND
    failure = machine.suffer("nvidia-smi", [gpu["uuid"] for gpu in chosen.values()])
    if failure or any(gpu["lost"] for gpu in chosen.values()):
        print(f"Failed for the requested devices : {failure or 'GPU_IS_LOST'}")
        return _STATUSES.get(failure or "GPU_IS_LOST", _OTHER)
    if "l" in options:
        _list(chosen)
        return 0
    return _set(machine, wanted, *options.popitem())


def _choose(state: Any, wanted: str | None) -> dict[int, Any]:
    return {
        index: gpu
        for index, gpu in enumerate(g for g in state["hardware"]["gpus"] if g["driver"] == "nvidia")
        if wanted is None or {str(index), gpu["uuid"], gpu["pciAddress"]} & {*wanted.split(",")}
    }


def _list(gpus: dict[int, Any]) -> None:
    print(_RULE)
    print(f"| {'GPU compute policies:':36}|\n| GPU     Name           Value        |\n|{'=' * 37}|")
    for index, gpu in gpus.items():
        print(f"| {index:3}   Timeslice       {gpu['timeSlice'].title():14}|\n{_RULE}")


def _set(machine: Machine, wanted: str | None, option: str, text: str) -> int:
    intervals = dict(zip("0123", _INTERVALS, strict=True))
    values = {"s": intervals, "c": _MODES, "p": {"0": "Disabled", "1": "Enabled"}}[option]
    if (value := values.get(text.upper())) is None:
        print(f"Invalid Argument: {text}")
        return _INVALID
    with machine.edit() as state:
        for index, gpu in _choose(state, wanted).items():
            if option == "s":
                gpu["timeSlice"] = value
                print(
                    f"Successfully set timeslice policy with value {value.title()} for GPU {index}"
                )
            elif option == "p":
                gpu["persistenceMode"] = value == "Enabled"
                print(f"{value} persistence mode for GPU {gpu['pciAddress']}.")
            else:
                gpu["computeMode"] = value
                print(f"Set compute mode to {text.upper()} for GPU {gpu['pciAddress']}.")
    return 0


if __name__ == "__main__":
    sys.exit(main(Machine(sys.argv[1]), sys.argv[2:]))
