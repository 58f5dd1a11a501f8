"""A real API server with its job controller and garbage collector, and a stand-in for the kubelet."""

import base64
import json
import os
import secrets
import signal
import ssl
import subprocess
import threading
import urllib.request
from contextlib import ExitStack, suppress
from urllib.error import HTTPError

import trustme

from paceline.launch.redis_binary import find_server
from tests.deploy.real.tools import from_conda_forge
from tests.ports import free_port
from tests.system.harness import running, wait_until

VERSION = "1.34"
_CONTROLLERS = "job,garbagecollector,ttl-after-finished,serviceaccount,namespace"


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.settings, self._token = folder, folder / "kubeconfig", secrets.token_hex(16)
        self.kubectl = from_conda_forge("kubectl", f"kubernetes-client={VERSION}")
        self._port = free_port()
        self.url = f"https://127.0.0.1:{self._port}"

    def start(self):
        folder, store, peer = self.folder, *(f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._write_credentials()
        self._start(
            from_conda_forge("etcd"),
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peer,
            unsafe_no_fsync="true",
        )
        self._start(
            from_conda_forge("kube-apiserver", f"kubernetes-server={VERSION}"),
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self._port,
            endpoint_reconciler_type="none",
            service_cluster_ip_range="10.80.0.0/24",
            tls_cert_file=folder / "server.pem",
            tls_private_key_file=folder / "server.key",
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=self.url,
            service_account_key_file=folder / "server.key",
            service_account_signing_key_file=folder / "server.key",
        )
        wait_until(lambda: self._answers("/api/v1/namespaces/default"), "the API server")
        self._start(
            from_conda_forge("kube-controller-manager", f"kubernetes-server={VERSION}"),
            kubeconfig=self.settings,
            secure_port=0,
            leader_elect="false",
            controllers=_CONTROLLERS,
        )

    def add_namespace(self):
        name = f"test-{secrets.token_hex(3)}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        wait_until(lambda: self._answers(f"/api/v1/namespaces/{name}/serviceaccounts/default"), "its account")
        return Namespace(self, name)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers, method=method
        )
        with self._opener.open(request, timeout=60) as reply:
            return json.load(reply)

    def _answers(self, path):
        with suppress(OSError):
            return self.call("GET", path)

    def _start(self, program, **flags):
        log = self.enter_context((self.folder / f"{program.name}.log").open("w"))
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        self.enter_context(running([program, *arguments], stdout=log, stderr=subprocess.STDOUT))

    def _write_credentials(self):
        authority, folder = trustme.CA(), self.folder
        server = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        server.cert_chain_pems[0].write_to_path(folder / "server.pem")
        server.private_key_pem.write_to_path(folder / "server.key")
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=folder / "ca.pem"))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\nguest-token,guest,2\n")
        users = {"admin": self._token, "guest": "guest-token"}
        settings = {
            "current-context": "admin",
            "clusters": [
                {"name": "test", "cluster": {"server": self.url, "certificate-authority": "ca.pem"}}
            ],
            "users": [{"name": name, "user": {"token": token}} for name, token in users.items()],
            "contexts": [{"name": name, "context": {"cluster": "test", "user": name}} for name in users],
        }
        self.settings.write_text(json.dumps(settings))


class Namespace:
    KINDS = ("jobs", "pods", "services", "configmaps", "secrets")

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def call(self, method, path, body=None):
        group = "/apis/batch/v1" if path.startswith("jobs") else "/api/v1"
        return self.cluster.call(method, f"{group}/namespaces/{self.name}/{path}", body)

    def all(self, kind):
        return self.call("GET", kind)["items"]

    def pods_of(self, service):
        return [pod for pod in self.all("pods") if pod["spec"]["containers"][0]["name"] == service]

    def assert_empties(self):
        wait_until(lambda: not any(map(self.all, self.KINDS)), "the end of every object")

    def set_state(self, pod, phase, state):
        container = pod["spec"]["containers"][0]
        status = {"name": container["name"], "image": container["image"], "imageID": "", "state": state}
        change = {"phase": phase, "containerStatuses": [status | {"ready": False, "restartCount": 0}]}
        self.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": change})

    def end(self, pod, status, message=None):
        ending = {"exitCode": status} | ({"message": message} if message else {})
        self.set_state(pod, "Failed" if status else "Succeeded", {"terminated": ending})


class Kubelet(threading.Thread):
    """Runs each pod's own arguments with its own variables, on a machine of its own, and reports back."""

    def __init__(self, namespace, network):
        super().__init__()
        self.namespace, self.network = namespace, network
        self.machines, self.statuses = {}, {}
        self._processes, self._signalled, self._over = {}, set(), threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self.join()

    def run(self):
        while not self._over.wait(0.3):
            for pod in self.namespace.all("pods"):
                with suppress(HTTPError):  # It has gone meanwhile.
                    self._tend(pod, pod["metadata"]["name"])

    def _tend(self, pod, name):
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if name not in self._processes:
            if not is_deleted and pod["status"]["phase"] == "Pending":
                self._start(pod, name)
        elif name not in self.statuses and (status := self._processes[name].poll()) is not None:
            self.statuses[name] = status
            self.namespace.end(pod, status)
        elif is_deleted and name in self.statuses:
            self.namespace.call("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0})
        elif is_deleted and name not in self._signalled:
            self._signalled.add(name)
            self.machines[name].signal(self._processes[name], signal.SIGTERM)

    def _start(self, pod, name):
        (container,), call = pod["spec"]["containers"], self.namespace.call
        settings, hidden = container["envFrom"]
        variables = call("GET", f"configmaps/{settings['configMapRef']['name']}")["data"]
        for key, value in call("GET", f"secrets/{hidden['secretRef']['name']}")["data"].items():
            variables[key] = base64.b64decode(value).decode()
        call("POST", f"pods/{name}/binding", {"metadata": {"name": name}, "target": {"name": "node"}})
        machine = self.machines[name] = self.network.add(name)
        for service in self.namespace.all("services"):
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                self.network.name(service["metadata"]["name"], machine)
        path = f"{find_server().parent}:{os.environ['PATH']}"
        self._processes[name] = machine.start(*container["args"], env={"PATH": path, **variables})
        self.namespace.set_state(pod, "Running", {"running": {}})
