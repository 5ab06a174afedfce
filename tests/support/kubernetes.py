"""A real Kubernetes control plane on loopback. No container runs: `tend` stands in for a node."""

import itertools
import os
import secrets
import ssl
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import trustme

from tests.support.processes import LOOPBACK, REPOSITORY, Process, free_port, is_listening
from tests.support.prometheus import write
from tests.support.tools import conda_tool, run

CONTROLLERS = (
    "statefulset-controller",
    "serviceaccount-controller",
    "endpoints-controller",
    "endpointslice-controller",
    "garbage-collector-controller",
    "persistentvolume-binder-controller",
)
NAMESPACE = "/api/v1/namespaces/default"


class Cluster:
    def __init__(self, folder: Path, url: str, authority: Path, token: str) -> None:
        self.kubeconfig = folder / "kubeconfig"
        server = {"server": url, "certificate-authority": str(authority)}
        context = {"cluster": "test", "user": "test"}
        write(
            self.kubeconfig,
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": "test", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": context}],
                "current-context": "test",
            },
        ).chmod(0o600)
        self.api = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=authority),
            trust_env=False,
            timeout=30,
        )
        # Nothing else is inherited, so that no developer's own cluster can be reached.
        path = [conda_tool("kubectl").parent, conda_tool("helm").parent, os.environ["PATH"]]
        self._env = {"PATH": ":".join(map(str, path)), "HOME": str(folder)}
        self._env["KUBECONFIG"] = str(self.kubeconfig)
        self._numbers = itertools.count(1)

    def shell(self, script: str) -> str:
        """Run commands as a user would, in the repository."""
        return run("bash", "-euo", "pipefail", "-c", script, env=self._env, cwd=REPOSITORY)

    def get(self, path: str) -> dict:
        return self.api.get(path).raise_for_status().json()

    def create(self, path: str, name: str, **fields: object) -> None:
        body = {"metadata": {"name": name}} | fields
        self.api.post(path, json=body).raise_for_status()

    def patch(self, path: str, **fields: object) -> httpx.Response:
        headers = {"content-type": "application/merge-patch+json"}
        return self.api.patch(path, json=fields, headers=headers)

    def tend(self, unready: Collection[str] = ()) -> dict[str, dict]:
        """Do once what a scheduler and a kubelet would. Return the pods that needed nothing."""
        steady = {}
        for pod in self.get(f"{NAMESPACE}/pods")["items"]:
            name = pod["metadata"]["name"]
            path = f"{NAMESPACE}/pods/{name}"
            ready = {"type": "Ready", "status": str(name not in unready)}
            if "deletionTimestamp" in pod["metadata"]:
                self.api.delete(path, params={"gracePeriodSeconds": 0})
            elif "nodeName" not in pod["spec"]:
                binding = {"metadata": {"name": name}, "target": {"name": "node"}}
                self.api.post(f"{path}/binding", json=binding)
            elif not any(ready.items() <= c.items() for c in pod["status"]["conditions"]):
                # Kubernetes refuses loopback here. Nothing connects to this address.
                address = pod["status"].get("podIP") or f"192.0.2.{next(self._numbers)}"
                status = {"phase": "Running", "podIP": address, "conditions": [ready]}
                self.patch(f"{path}/status", status=status)
            else:
                steady[name] = pod
        return steady

    def _is_ready(self) -> bool:
        try:
            return self.api.get("/readyz").is_success and self.api.get(NAMESPACE).is_success
        except httpx.TransportError:
            return False

    def _furnish(self) -> None:
        level = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.patch(NAMESPACE, metadata={"labels": level}).raise_for_status()
        self.create("/api/v1/nodes", "node")
        default = {"storageclass.kubernetes.io/is-default-class": "true"}
        self.create(
            "/apis/storage.k8s.io/v1/storageclasses",
            "disks",
            metadata={"name": "disks", "annotations": default},
            provisioner="kubernetes.io/no-provisioner",
            allowVolumeExpansion=True,
        )
        for number in range(8):
            volume = {
                "storageClassName": "disks",
                "accessModes": ["ReadWriteOnce"],
                "capacity": {"storage": "4Gi" if number < 4 else "8Gi"},
                "csi": {"driver": "none.example.com", "volumeHandle": str(number)},
            }
            self.create("/api/v1/persistentvolumes", f"disk-{number}", spec=volume)


@contextmanager
def control_plane(folder: Path) -> Iterator[Cluster]:
    """Its default namespace enforces the `restricted` Pod Security level."""
    authority, token = trustme.CA(), secrets.token_hex(16)
    served = authority.issue_cert(LOOPBACK)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    served.cert_chain_pems[0].write_to_path(certificate := folder / "certificate.pem")
    served.private_key_pem.write_to_path(key := folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    port, etcd_port = free_port(), free_port()
    store, peer = f"http://{LOOPBACK}:{etcd_port}", f"http://{LOOPBACK}:{free_port()}"
    cluster = Cluster(folder, f"https://{LOOPBACK}:{port}", folder / "ca.pem", token)

    def server(name, ready, **flags):
        options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        return Process([conda_tool(name), *options], folder / f"{name}.log", ready=ready)

    etcd = server(
        "etcd",
        lambda: is_listening(etcd_port),
        data_dir=folder / "etcd",
        listen_client_urls=store,
        advertise_client_urls=store,
        listen_peer_urls=peer,
        initial_advertise_peer_urls=peer,
        initial_cluster=f"default={peer}",
    )
    api = server(
        "kube-apiserver",
        cluster._is_ready,
        etcd_servers=store,
        bind_address=LOOPBACK,
        advertise_address=LOOPBACK,
        endpoint_reconciler_type="none",
        secure_port=port,
        tls_cert_file=certificate,
        tls_private_key_file=key,
        token_auth_file=folder / "tokens.csv",
        service_account_issuer="test",
        service_account_key_file=certificate,
        service_account_signing_key_file=key,
        service_cluster_ip_range="198.51.100.0/24",
    )
    controllers = server(
        "kube-controller-manager",
        lambda: cluster.api.get(f"{NAMESPACE}/serviceaccounts/default").is_success,
        kubeconfig=cluster.kubeconfig,
        controllers=",".join(CONTROLLERS),
        leader_elect="false",
        secure_port=0,
    )
    with cluster.api, etcd, api, controllers:
        cluster._furnish()
        yield cluster
