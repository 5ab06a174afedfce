"""Reads who emitted a span from its resource and scope."""

from hashlib import blake2b

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from spanguard.dialects.parsing.values import text
from spanguard.model.owners import label_for, owner_text
from spanguard.model.spans import MAX_NAME, Origin


def origin_of(resource: bytes, scope: bytes, owner_attributes: tuple[str, ...] = ()) -> Origin:
    attributes = {
        item.key: item.value.SerializeToString()
        for item in Resource.FromString(resource).attributes
    }
    library = InstrumentationScope.FromString(scope)
    owner = {label_for(key): text(attributes, key) for key in owner_attributes}
    return Origin(
        process=blake2b(repr(sorted(attributes.items())).encode(), digest_size=8).digest(),
        service=text(attributes, "service.name") or "unknown_service",
        namespace=text(attributes, "service.namespace") or text(attributes, "k8s.namespace.name"),
        environment=text(attributes, "deployment.environment.name")
        or text(attributes, "deployment.environment"),
        version=text(attributes, "service.version"),
        instance=text(attributes, "service.instance.id") or _process_name(attributes),
        scope=library.name[:MAX_NAME],
        scope_version=library.version[:MAX_NAME],
        owner=owner_text({label: value for label, value in owner.items() if value}),
    )


def _process_name(attributes: dict[str, bytes]) -> str:
    host = text(attributes, "k8s.pod.name") or text(attributes, "host.name")
    pid = text(attributes, "process.pid")
    return f"{host}:{pid}" if host and pid else ""
