import os
import pickle
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from braze.devices import open_device
from braze.devices.cuda.toolchain import process, search
from braze.ir.types import TensorType
from braze.runtime.call import call
from braze.runtime.executable.executable import Executable
from braze.runtime.executable.kernel import KernelSpec, LoaderSpec, Slice, WorkDimensions
from braze.runtime.executable.thunks import KernelThunk
from braze.toolkit import toolchain
from braze.toolkit.toolchain import Tool, assemble, bundle, find_tool, fit_ptx, link

EXAMPLE = Path(__file__).parents[2] / "examples" / "toolkit" / "toolchain.py"
HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


def hungry_kernel(name, live):
    """A kernel that holds `live` values at once."""
    loads = "".join(f"ld.volatile.global.f32 %f{i}, [%a+{4 * i}];\n" for i in range(live))
    stores = "".join(f"st.volatile.global.f32 [%a+{4 * i}], %f{live - 1 - i};\n" for i in range(live))
    declarations = f".reg .u64 %a;\n.reg .f32 %f<{live}>;\nld.param.u64 %a, [p];\n"
    return f".visible .entry {name}(.param .u64 p) {{\n{declarations}{loads}{stores}ret;\n}}\n"


def fake_tool(directory, script, name="faketool"):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def versioned(directory, version):
    return fake_tool(directory, f"echo 'Cuda compilation tools, release 1.0, V{version}'")


@pytest.fixture
def places(tmp_path, monkeypatch):
    """Every place that is searched, best first, all of them empty."""
    (tmp_path / "site/nvidia").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(search, "_USUAL_ROOTS", (str(tmp_path / "usual"),))
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    return [tmp_path / place for place in ("preferred/bin", "site/nvidia/cu13/bin", "path", "home/bin", "usual/bin")]


def test_search_order(places):
    for rank, place in reversed(list(enumerate(places))):
        path = versioned(place, f"12.{rank}.5")
        assert find_tool("faketool", places[0].parent) == Tool(path, (12, rank, 5))


def test_unacceptable_copies_are_skipped_and_listed(places):
    versioned(places[0], "11.2.0")
    versioned(places[1], "12.3.103")
    fake_tool(places[2], "echo nonsense")
    versioned(places[3], "13.0.0").chmod(0o644)
    arguments = ("faketool", places[0].parent, (12, 0, 0), [(12, 3, 103)])
    with pytest.raises(toolchain.ToolNotFoundError) as raised:
        find_tool(*arguments)
    reasons = ["version 11.2.0 is older", "version 12.3.103 is excluded", "does not report", "cannot be run", "no such"]
    for place, reason in zip(places, reasons):
        assert f"{place}/faketool: {reason}" in str(raised.value)
    assert 'pip install ".[cuda]"' in str(raised.value)
    good = versioned(places[4], "12.4.0")
    assert find_tool(*arguments).path == good


def test_the_search_passes_a_folder_that_cannot_be_read_and_a_wheel_that_cannot_run(places, tmp_path):
    sys.path.insert(0, "/" + "long" * 100)
    (tmp_path / "site/nvidia_cuda_nvcc-13.0.88.dist-info").mkdir()
    fake_tool(places[1], "", "ptxas").chmod(0o644)
    usable = fake_tool(places[2], "echo V12.8.1", "ptxas")
    assert find_tool("ptxas").path == usable


def test_an_explicit_path_has_no_fallback(places, tmp_path):
    versioned(places[2], "13.0.0")
    explicit = versioned(tmp_path / "elsewhere", "12.1.0")
    assert find_tool(str(explicit)).version == (12, 1, 0)
    with pytest.raises(toolchain.ToolNotFoundError, match="older"):
        find_tool(str(explicit), minimum=(13, 0, 0))


def test_a_tool_is_asked_for_its_version_once(places):
    path = fake_tool(places[2], 'echo run >> "$0.log"; echo V12.5.1')
    assert find_tool("faketool") == find_tool("faketool")
    assert path.with_suffix(".log").read_text() == "run\n"


def test_a_wheel_gives_the_version_without_a_process(places, tmp_path):
    fake_tool(places[1], "exit 1", name="ptxas")
    (tmp_path / "site/nvidia_cuda_nvcc-13.1.80.dist-info").mkdir()
    assert find_tool("ptxas").version == (13, 1, 80)


def test_libdevice_is_found_beside_a_ptxas_on_the_path(places, tmp_path):
    with pytest.raises(toolchain.ToolNotFoundError, match=r"usual/nvvm/libdevice/libdevice\.10\.bc: no such file"):
        toolchain.find_libdevice(tmp_path / "preferred")
    fake_tool(places[2], "", name="ptxas")
    library = fake_tool(tmp_path / "nvvm/libdevice", "", name="libdevice.10.bc")
    assert toolchain.find_libdevice(tmp_path / "preferred") == library


def test_real_libdevice_is_bitcode():
    assert toolchain.find_libdevice().read_bytes().startswith(b"BC\xc0\xde")


def test_report_and_cancel_on_spill():
    ptx = HEADER + hungry_kernel("light", 2) + hungry_kernel("heavy", 100)
    roomy = assemble(ptx, "sm_90", cancel_on_spill=True)
    assert roomy.cubin.startswith(b"\x7fELF")
    assert roomy.kernels["light"].registers < 32 < 100 <= roomy.kernels["heavy"].registers
    tight = assemble(ptx, "sm_90", options=["--maxrregcount=32", "--warn-on-spills"])
    assert not tight.kernels["light"].spills
    assert 0 < tight.kernels["heavy"].spill_stores <= 400
    with pytest.raises(toolchain.RegisterSpillError, match="heavy") as raised:
        assemble(ptx, "sm_90", options=["--maxrregcount=32"], cancel_on_spill=True)
    assert pickle.loads(pickle.dumps(raised.value)).kernels == {"heavy": tight.kernels["heavy"]}


def test_newest_ptx_version_is_the_limit():
    major, minor = toolchain.newest_ptx_version()
    ptx = HEADER + hungry_kernel("k", 1)
    assert assemble(ptx.replace("8.0", f"{major}.{minor}"), "sm_90").cubin
    with pytest.raises(toolchain.PtxVersionError):
        assemble(ptx.replace("8.0", f"{major + 1}.0"), "sm_90")


def test_rejected_input():
    with pytest.raises(toolchain.UnknownArchitectureError, match="sm_999"):
        assemble(HEADER, "sm_999")
    with pytest.raises(toolchain.AssemblyError, match="line 4"):
        assemble(HEADER + "nonsense;", "sm_90")


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("echo 'ptxas fatal : Register allocation failed' >&2; exit 255", toolchain.RegisterAllocationError),
        ("kill -SEGV $$", toolchain.BrokenToolError),
        ("exit 0", toolchain.BrokenToolError),
        ("exec sleep 60", toolchain.ToolTimeoutError),
    ],
)
@pytest.mark.parametrize("ptx", [HEADER, lambda: HEADER], ids=["text", "function"])
def test_failing_tool(tmp_path, script, error, ptx):
    timeout = 0.2 if error is toolchain.ToolTimeoutError else 60
    with pytest.raises(error):
        assemble(ptx, "sm_90", ptxas=Tool(fake_tool(tmp_path, script), (13, 0, 0)), timeout=timeout)


def test_ptx_that_is_made_while_ptxas_starts_needs_no_files(monkeypatch):
    ptx = HEADER + hungry_kernel("kernel", 100)
    wanted = assemble(ptx, "sm_90")
    monkeypatch.setattr(process, "tempfile", None)
    got = assemble(lambda: ptx, "sm_90")
    assert (got.cubin, got.kernels) == (wanted.cubin, wanted.kernels)


def test_a_whole_cubin_and_report_need_not_wait_for_the_exit(tmp_path):
    ptx = HEADER + hungry_kernel("first", 2) + hungry_kernel("second", 2000)  # more than a pipe holds
    wanted = assemble(ptx, "sm_90", optimise=False)
    (tmp_path / "cubin").write_bytes(wanted.cubin)
    reports = (f"Compiling entry function '{name}'\nUsed 7 registers\nCompile time = 1 ms" for name in wanted.kernels)
    script = f"cat > /dev/null; cat {tmp_path}/cubin\n" + "".join(f'echo "{each}" >&2\n' for each in reports)
    lingering = Tool(fake_tool(tmp_path, script + "exec sleep 600"), (13, 0, 0))
    got = assemble(lambda: ptx, "sm_90", ptxas=lingering, timeout=60)
    assert got.cubin == wanted.cubin
    assert {name: report.registers for name, report in got.kernels.items()} == dict.fromkeys(wanted.kernels, 7)


def test_a_tool_that_cannot_read_a_pipe_gets_a_file(tmp_path):
    picky = fake_tool(tmp_path, f'[ -f "$1" ] && exec {toolchain.find_ptxas().path} "$@"')
    ptx = HEADER + hungry_kernel("kernel", 2)
    assert list(assemble(lambda: ptx, "sm_90", ptxas=Tool(picky, (13, 0, 0))).kernels) == ["kernel"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_meanwhile_does_not_keep_ptxas_waiting():
    children, (wait, release) = [], os.pipe()

    def fork_and_make():
        children.append(os.fork())
        if not children[0]:
            os._exit(len(os.read(wait, 1)))
        return HEADER

    try:
        assert assemble(fork_and_make, "sm_90", timeout=30).cubin
    finally:
        os.write(release, b"!")
        os.waitpid(children[0], 0)
        os.close(wait), os.close(release)


def test_threads_get_their_own_results():
    names = [f"kernel{index}" for index in range(6)]
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda name: assemble(HEADER + hungry_kernel(name, 2), "sm_90"), names)
    assert [list(result.kernels) for result in results] == [[name] for name in names]


def test_a_tolerated_spill_cancels_nothing():
    ptx, tight = HEADER + hungry_kernel("heavy", 40), ["--maxrregcount=32"]
    spilled = assemble(ptx, "sm_90", options=tight).kernels["heavy"].spill_stores
    assert assemble(ptx, "sm_90", options=tight, cancel_on_spill=True, tolerated_spill=spilled).cubin
    with pytest.raises(toolchain.RegisterSpillError):
        assemble(ptx, "sm_90", options=tight, cancel_on_spill=True, tolerated_spill=spilled - 1)


def test_options_reach_the_tool():
    ptx = HEADER + hungry_kernel("k", 20)
    assert len(assemble(ptx, "sm_90", optimise=False).cubin) > len(assemble(ptx, "sm_90").cubin)
    assert assemble(ptx, "sm_90", ptxas=str(toolchain.find_ptxas().path)).cubin == assemble(ptx, "sm_90").cubin
    with pytest.raises(toolchain.AssemblyError, match="nonsense"):
        assemble(ptx, "sm_90", options=["--nonsense"])
    with pytest.raises(TypeError, match="not one string"):
        assemble(ptx, "sm_90", options="-O1")


@pytest.mark.parametrize("find", [toolchain.find_ptxas, toolchain.find_nvlink, toolchain.find_fatbinary])
def test_the_real_tools_say_the_version_of_their_wheel(find, tmp_path):
    (elsewhere := tmp_path / "tool").symlink_to(find().path)
    assert toolchain.tool_version(elsewhere) == find().version >= (12, 0, 0)


def test_ptx_is_fitted_to_the_assembler(tmp_path):
    future = HEADER.replace("8.0", "42.1") + hungry_kernel("k", 1)
    assert assemble(fit_ptx(future), "sm_90").cubin
    assert fit_ptx(HEADER) == HEADER
    old = Tool(fake_tool(tmp_path, "echo \"Unsupported .version 99.9; current version is '7.8'\"; exit 1"), (11, 8, 0))
    assert fit_ptx(HEADER, old) == HEADER.replace("8.0", "7.8")
    assert toolchain.accepted_ptx_version((8, 1), Tool(tmp_path / "never run", (12, 1, 0))) == (8, 1)


@pytest.mark.parametrize("written", ["sm_90", "sm_90a"])
@pytest.mark.parametrize(("body", "needed"), [("", "sm_90"), ("wgmma.fence.sync.aligned;", "sm_90a")])
def test_only_hoppers_own_instructions_get_its_own_architecture(written, body, needed):
    ptx = fit_ptx(HEADER.replace("sm_90", written) + f".visible .entry k() {{ {body} ret; }}")
    assert f".target {needed}\n" in ptx and assemble(ptx, "sm_90").architecture == needed
    assert assemble(lambda: ptx, "sm_90").architecture == needed


@pytest.fixture(scope="module")
def halves():
    """A kernel, and the function that it calls."""
    example = runpy.run_path(str(EXAMPLE))
    return [assemble(example[name], "sm_90", relocatable=True).cubin for name in ("KERNEL", "FUNCTION")]


def test_linking_resolves_what_each_half_lacks(halves):
    linked = link(halves, "sm_90")
    assert linked.startswith(b"\x7fELF") and b".text.apply" in linked and b".text.square" in linked
    assert b".text.square" not in halves[0]


@pytest.mark.parametrize(
    ("chosen", "architecture", "error", "message"),
    [
        ([0], "sm_90", toolchain.LinkError, "Undefined reference to 'square' in '0.cubin'"),
        ([0, 1, 1], "sm_90", toolchain.LinkError, "Multiple definition"),
        ([0, 1], "sm_80", toolchain.LinkError, "does not match"),
        ([0, 2], "sm_90", toolchain.LinkError, "1.cubin is not"),
        ([], "sm_90", toolchain.LinkError, "no cubins"),
        ([0, 1], "sm_999", toolchain.UnknownArchitectureError, "sm_999"),
    ],
)
def test_what_cannot_be_linked(halves, chosen, architecture, error, message):
    with pytest.raises(error, match=message):
        link([[*halves, HEADER][index] for index in chosen], architecture)


def test_a_fatbin_holds_each_image():
    ptx = HEADER.replace("sm_90", "sm_80") + hungry_kernel("held", 2)
    cubins = [(architecture, assemble(ptx, architecture).cubin) for architecture in ("sm_80", "sm_90", "sm_90a")]
    plain, packed = (bundle([*cubins, ("sm_80", ptx)], compress=compress) for compress in (False, True))
    assert plain[:4] == packed[:4] == (0xBA55ED50).to_bytes(4, "little") and len(packed) < len(plain)
    assert all(cubin in plain for _, cubin in cubins) and b".entry held" in plain


def test_what_cannot_be_bundled(halves):
    for images in [], [("sm_80", halves[0])], [("sm_90", b"junk")], [("sm_90", "junk")]:
        with pytest.raises(toolchain.BundleError):
            bundle(images)
    with pytest.raises(toolchain.UnknownArchitectureError, match="hopper"):
        bundle([("hopper", halves[0])])


def test_every_tool_times_out(halves, tmp_path):
    hung = Tool(fake_tool(tmp_path, "exec sleep 60"), (13, 0, 0))
    with pytest.raises(toolchain.ToolTimeoutError):
        link(halves, "sm_90", nvlink=hung, timeout=0.1)
    with pytest.raises(toolchain.ToolTimeoutError):
        bundle([("sm_90", HEADER)], fatbinary=hung, timeout=0.1)


def test_the_example(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "apply uses" in printed and "Undefined reference" in printed and "A fatbin of" in printed


@pytest.mark.gpu
@pytest.mark.parametrize("bundled", [False, True])
def test_a_kernel_linked_from_two_cubins_runs(bundled):
    device, example = open_device("cuda"), runpy.run_path(str(EXAMPLE))
    architecture = device.target.architecture
    image = example["linked_for"](architecture)
    image = bundle([(architecture, image)]) if bundled else image
    values = np.arange(64, dtype=np.float32)
    types, buffers = (TensorType(values.shape, values.dtype),), tuple(Slice(index, 0, 256) for index in range(2))
    thunk = KernelThunk(0, KernelSpec("apply", WorkDimensions((1, 1, 1), (64, 1, 1)), buffers, frozenset({0})))
    executable = Executable("linked", device.target, types, types, (thunk,), (LoaderSpec("cubin", image, "apply", 2),))
    np.testing.assert_array_equal(call(device.load(executable), device, [values])[0], values * values)
