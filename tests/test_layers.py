"""What importing a layer costs. The order of the layers is checked by `lint-imports`, from pyproject.toml."""

from pjrt_support import output_of


def test_running_an_executable_needs_neither_jax_nor_the_compiler():
    script = """
        import importlib, pkgutil, sys
        import braze.devices, braze.runtime

        for package in (braze.devices, braze.runtime):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        braze.devices.open_device("host"), braze.devices.open_device("sim")
        print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("braze.")}))
        print("jax" in sys.modules, "jaxlib" in sys.modules)
    """
    assert output_of(script) == ["devices errors ir native runtime", "False False"]


def test_a_plain_program_imports_only_the_passes_that_it_runs():
    script = """
        import sys, jax, numpy
        jax.jit(lambda x: (x + 1).sum())(numpy.arange(9.0))
        late = ("braze.compiler.graph_passes", "braze.passes.unbatch", "braze.codegen.stages.tiled")
        print("braze.compiler.pipeline" in sys.modules, [name for name in late if name in sys.modules])
    """
    assert output_of(script, BRAZE_DEVICE="host", BRAZE_CACHE_MB="0") == ["True []"]
