"""Describes a kernel's launch in the driver's structures."""

from collections.abc import Callable, Iterator

from braze.devices.cuda.driver.api import Handle, cuda
from braze.runtime.executable.kernel import KernelSpec


def describe_shape(description: Handle, spec: KernelSpec) -> None:
    """Fill in the fields that CUDA_KERNEL_NODE_PARAMS and CUlaunchConfig share."""
    description.gridDimX, description.gridDimY, description.gridDimZ = spec.work.groups
    description.blockDimX, description.blockDimY, description.blockDimZ = spec.work.items
    description.sharedMemBytes = spec.scratch_bytes


def _attributes(spec: KernelSpec, early: bool, new_value: Callable[[], Handle]) -> Iterator[tuple[str, Handle]]:
    """Names and values. The bindings have one type of value for launches, and another for graph nodes."""
    if early:
        value = new_value()
        value.programmaticStreamSerializationAllowed = 1
        yield "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", value
    if spec.work.is_clustered:
        value = new_value()
        value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = spec.work.cluster
        yield "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION", value
    if spec.cooperative:
        value = new_value()
        value.cooperative = 1
        yield "CU_LAUNCH_ATTRIBUTE_COOPERATIVE", value


def set_node_attributes(node: Handle, spec: KernelSpec) -> None:
    for name, value in _attributes(spec, False, cuda.CUkernelNodeAttrValue):
        cuda.cuGraphKernelNodeSetAttribute(node, getattr(cuda.CUkernelNodeAttrID, name), value)


def configure_launch(spec: KernelSpec, stream: Handle, early: bool = False) -> Handle:
    """A CUlaunchConfig. An `early` kernel may start before the one ahead of it in the stream has ended."""
    attributes = []
    for name, value in _attributes(spec, early, cuda.CUlaunchAttributeValue):
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id, attribute.value = getattr(cuda.CUlaunchAttributeID, name), value
    configuration = cuda.CUlaunchConfig()
    describe_shape(configuration, spec)
    configuration.hStream = stream
    configuration.attrs, configuration.numAttrs = attributes, len(attributes)
    return configuration
