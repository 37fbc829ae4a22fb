import os
from pathlib import Path

import pytest

from gpu_cdi import libraries
from gpu_cdi.driver import Driver
from gpu_cdi.errors import CdiError
from gpu_cdi.roots import Root, Roots
from gpu_cdi.spec import DeviceNode

V = "550.163.01"
DEBIAN = f"/usr/lib/{os.uname().machine}-linux-gnu"
ON_HOST = "/run/nvidia/driver"
HOOK = "/opt/nvidia-cdi-hook"
PCI = "0000:3b:00.0"


def put(root, *paths, content=b""):
    """`a -> b` makes a link."""
    for entry in paths:
        name, _, target = entry.partition(" -> ")
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target) if target else path.write_bytes(content)


def install(root, folder=DEBIAN):
    for stem in ("libcuda", "libnvidia-ml"):
        put(root, f"{folder}/{stem}.so.{V}", f"{folder}/{stem}.so.1 -> {stem}.so.{V}")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "driver").mkdir()
    return tmp_path / "driver"


@pytest.fixture
def host(tmp_path):
    table = b"Character devices:\n235 nvidia-caps\n195 nvidia\n509 nvidia-uvm\n\n"
    put(tmp_path / "host", "proc/devices", content=table + b"Block devices:\n 7 nvidia\n")
    return tmp_path / "host"


@pytest.fixture
def roots(root, host):
    return Roots(Root(root, Path(ON_HOST)), host)


def mounts(roots, hook=HOOK):
    found = Driver(roots, V, hook).common_edits.mounts
    assert all(mount.host_path.startswith(f"{ON_HOST}/") for mount in found)
    return {mount.container_path: mount.host_path.removeprefix(ON_HOST) for mount in found}


@pytest.mark.parametrize(
    "place",
    [DEBIAN, f"{DEBIAN}/nvidia/current", "/usr/lib64", "/lib64", "/usr/local/glibc/usr/lib", ""],
    ids=["ubuntu", "debian", "rhel", "gke", "talos", "flat"],
)
def test_each_layout_gives_nvml_and_a_libcuda_that_any_image_finds(roots, root, place):
    install(root, place)
    assert libraries.find_nvml(roots.driver) == f"{place}/libnvidia-ml.so.{V}"
    assert mounts(roots)[f"{place}/libcuda.so.{V}"] == f"{place}/libcuda.so.{V}"
    without_hook = mounts(roots, hook=None)
    for name in (f"{DEBIAN}/libcuda.so.1", "/usr/lib64/libcuda.so.1", f"{DEBIAN}/libcuda.so"):
        assert without_hook[name] == f"{place}/libcuda.so.{V}"


def test_a_root_without_links_works(roots, root):
    put(root, f"{DEBIAN}/libnvidia-ml.so.{V}", f"{DEBIAN}/libcuda.so.{V}")
    assert libraries.find_nvml(roots.driver) == f"{DEBIAN}/libnvidia-ml.so.{V}"
    assert {f"{DEBIAN}/libcuda.so.1", f"{DEBIAN}/libnvidia-ml.so.1"} <= set(mounts(roots, None))


def test_the_loader_cache_leads_to_other_folders_but_not_to_32_bit_ones(roots, root):
    put(root, "/opt/32/libnvidia-ml.so.1", content=b"\x7fELF\x01")
    put(root, "/opt/64/libnvidia-ml.so.1", content=b"\x7fELF\x02")
    cache = b"cache\0/opt/32/libnvidia-ml.so.1\0/opt/64/libnvidia-ml.so.1\0"
    put(root, "/etc/ld.so.cache", content=cache)
    assert libraries.find_nvml(roots.driver) == "/opt/64/libnvidia-ml.so.1"


def test_a_missing_library_error_lists_the_places_tried(roots):
    with pytest.raises(CdiError, match=f"under the driver root .*driver.*{DEBIAN}/nvidia/current"):
        libraries.find_nvml(roots.driver)


def test_files_of_another_driver_version_are_never_handed_out(roots, root):
    install(root)
    put(root, f"{DEBIAN}/libnvidia-glcore.so.535.1.02")
    assert not [path for path in mounts(roots) if "535" in path]
    with pytest.raises(CdiError, match="no libraries of the running driver 570"):
        Driver(roots, "570.1", HOOK)


def test_links_resolve_inside_the_root(roots, root):
    install(root)
    put(
        root,
        "/lib -> usr/lib",
        "/usr/bin/nvidia-smi -> /etc/alternatives/smi",
        "/etc/alternatives/smi -> /usr/lib/nvidia/current/nvidia-smi",
        "/usr/lib/nvidia/current/nvidia-smi",
        f"/usr/bin/nvidia-imex -> {ON_HOST}/opt/imex",
        "/opt/imex",
        "/usr/bin/nvidia-debugdump -> ../../../../../../../../bin/sh",
        "/usr/bin/nvidia-xconfig -> nvidia-xconfig",
    )
    assert mounts(roots) == {
        f"{DEBIAN}/libcuda.so.{V}": f"{DEBIAN}/libcuda.so.{V}",
        f"{DEBIAN}/libnvidia-ml.so.{V}": f"{DEBIAN}/libnvidia-ml.so.{V}",
        "/usr/bin/nvidia-smi": "/usr/lib/nvidia/current/nvidia-smi",
        "/usr/bin/nvidia-imex": "/opt/imex",
    }


def test_graphics_files_firmware_and_sockets_are_mounted_and_neutral_libraries_are_not(
    roots, root, host
):
    same_place = [
        f"{DEBIAN}/vdpau/libvdpau_nvidia.so.{V}",
        f"{DEBIAN}/libnvidia-egl-gbm.so.1.1.2",
        f"{DEBIAN}/libnvidia-nvvm70.so.4",
        "/usr/lib/xorg/modules/drivers/nvidia_drv.so",
        f"{DEBIAN}/nvidia/xorg/libglxserver_nvidia.so.{V}",
        f"/lib/firmware/nvidia/{V}/gsp_ga10x.bin",
        f"/custom/nvidia/{V}/gsp_tu10x.bin",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        "/etc/OpenCL/vendors/nvidia.icd",
        "/run/nvidia-persistenced/socket",
    ]
    install(root)
    put(root, *same_place, "/vulkan/icd.d/nvidia_icd.json", f"{DEBIAN}/libGL.so.1.7.0")
    put(host, "/sys/module/firmware_class/parameters/path", content=b"/custom\n")
    same_place += [f"{DEBIAN}/libcuda.so.{V}", f"{DEBIAN}/libnvidia-ml.so.{V}"]

    assert mounts(roots) == {
        **{path: path for path in same_place},
        "/etc/vulkan/icd.d/nvidia_icd.json": "/vulkan/icd.d/nvidia_icd.json",
    }
    writable = [m for m in Driver(roots, V, HOOK).common_edits.mounts if "ro" not in m.options]
    assert [mount.container_path for mount in writable] == ["/run/nvidia-persistenced/socket"]


def test_hooks_make_links_and_update_the_cache_in_order(roots, root):
    install(root)
    put(root, f"{DEBIAN}/libnvidia-allocator.so.{V}")
    hooks = Driver(roots, V, HOOK).common_edits.hooks
    assert {(hook.hook_name, hook.path) for hook in hooks} == {("createContainer", HOOK)}
    assert [" ".join(hook.args) for hook in hooks] == [
        "nvidia-cdi-hook create-symlinks"
        f" --link libcuda.so.{V}::{DEBIAN}/libcuda.so"
        f" --link libcuda.so.{V}::{DEBIAN}/libcuda.so.1"
        f" --link ../libnvidia-allocator.so.{V}::{DEBIAN}/gbm/nvidia-drm_gbm.so"
        f" --link libnvidia-ml.so.{V}::{DEBIAN}/libnvidia-ml.so.1",
        f"nvidia-cdi-hook enable-cuda-compat --host-driver-version={V}",
        f"nvidia-cdi-hook update-ldcache --folder {DEBIAN}",
        "nvidia-cdi-hook disable-device-node-modification",
    ]
    assert Driver(roots, V, None).common_edits.hooks == ()
    assert Driver(roots, V, "/bin/nvidia-ctk").common_edits.hooks[0].args[1] == "hook"


@pytest.mark.parametrize("hook", [HOOK, None])
def test_an_images_wish_for_all_gpus_is_always_overridden(roots, root, hook):
    install(root)
    assert "NVIDIA_VISIBLE_DEVICES=void" in Driver(roots, V, hook).common_edits.env


def test_numbers_come_from_the_kernels_tables_where_there_is_no_node(roots, root):
    install(root)
    driver = Driver(roots, V, HOOK)
    nodes = (*driver.common_edits.device_nodes, *driver.gpu_edits(3, PCI).device_nodes)
    assert nodes == (
        DeviceNode("/dev/nvidiactl", "c", 195, 255, file_mode=0o666),
        DeviceNode("/dev/nvidia-uvm", "c", 509, 0, file_mode=0o666),
        DeviceNode("/dev/nvidia-uvm-tools", "c", 509, 1, file_mode=0o666),
        DeviceNode("/dev/nvidia3", "c", 195, 3, file_mode=0o666),
    )


def test_numbers_come_from_the_node_where_there_is_one(roots, root, monkeypatch):
    install(root)
    put(root, "/dev/nvidia3")
    # Only root can make a node, so this one borrows the status of /dev/null.
    stat = Path.stat
    monkeypatch.setattr(
        Path, "stat", lambda p, **o: stat(Path("/dev/null") if p.name == "nvidia3" else p, **o)
    )
    [node] = Driver(roots, V, HOOK).gpu_edits(3, PCI).device_nodes
    assert node == DeviceNode("/dev/nvidia3", "c", 1, 3, f"{ON_HOST}/dev/nvidia3", 0o666)


def test_the_dev_root_is_the_driver_root_only_if_that_has_a_dev_folder(roots, root, host):
    assert roots.dev == Root(host, Path("/"))
    (root / "dev").mkdir()
    assert roots.dev == roots.driver


def test_an_old_driver_is_found_under_its_old_name_and_a_missing_uvm_is_reported(roots, root, host):
    install(root)
    put(host, "proc/devices", content=b"Character devices:\n195 nvidia-frontend\n")
    driver = Driver(roots, V, HOOK)
    assert [node.path for node in driver.common_edits.device_nodes] == ["/dev/nvidiactl"]
    assert ["nvidia-uvm" in gap for gap in driver.gaps()] == [True]

    put(host, "proc/devices", content=b"Character devices:\n195 nvidia-frontend\n9 nvidia-uvm\n")
    assert driver.changed_on_disk()


def test_no_numbers_at_all_is_an_error(roots, root, host):
    install(root)
    put(host, "proc/devices", content=b"Character devices:\n")
    with pytest.raises(CdiError, match="load the nvidia kernel module"):
        Driver(roots, V, HOOK)


def test_a_gpu_gets_its_own_drm_nodes_and_their_links(roots, root, host):
    install(root)
    put(host, f"/sys/bus/pci/devices/{PCI}/drm/renderD129/dev", content=b"226:129\n")
    put(host, "/sys/bus/pci/devices/0000:5d:00.0/drm/renderD128/dev", content=b"226:128\n")
    put(host, "/dev/dri/renderD129", f"/dev/dri/by-path/pci-{PCI}-render -> ../renderD129")
    edits = Driver(roots, V, HOOK).gpu_edits(0, PCI)
    assert [(node.path, node.major, node.minor) for node in edits.device_nodes] == [
        ("/dev/nvidia0", 195, 0),
        ("/dev/dri/renderD129", 226, 129),
    ]
    [hook] = edits.hooks
    assert hook.args[-1] == f"../renderD129::/dev/dri/by-path/pci-{PCI}-render"


@pytest.mark.parametrize(
    "path", ["/run/nvidia-persistenced/socket", "/usr/bin/nvidia-smi", f"{DEBIAN}/libx.so.{V}"]
)
def test_a_mounted_file_that_goes_is_noticed(roots, root, path):
    install(root)
    put(root, path)
    os.utime((root / path[1:]).parent, (0, 0))  # So that no clock tick is needed.
    driver = Driver(roots, V, HOOK)
    assert not driver.changed_on_disk()
    (root / path[1:]).unlink()
    assert driver.changed_on_disk()
