"""A Kafka broker on loopback. `python -m tests.support.kafka` fetches its jars."""

import base64
import os
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

from tests.support.processes import LOOPBACK, Process, free_port, is_listening
from tests.support.tools import installed, run

VERSION = "4.1.0"
_POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>spanguard</groupId><artifactId>tests</artifactId><version>1</version>
<dependencies><dependency><groupId>org.apache.kafka</groupId>
<artifactId>kafka_2.13</artifactId><version>{VERSION}</version></dependency></dependencies>
</project>"""


def jars() -> Path:
    folder = platformdirs.user_cache_path("spanguard-tests") / f"kafka-{VERSION}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                Path(scratch, "pom.xml").write_text(_POM)
                goal = "dependency:copy-dependencies", "-DoutputDirectory=jars"
                run(installed("mvn"), "--quiet", "--batch-mode", *goal, cwd=scratch)
                Path(scratch, "jars").rename(folder)
    return folder


class Kafka(Process):
    """Topics are made on first use, with six partitions and one copy of each.

    `joins` makes this a second broker of that one's cluster.
    """

    def __init__(self, directory: Path, joins: "Kafka | None" = None) -> None:
        port = free_port()
        self.address = f"{LOOPBACK}:{port}"
        self.controller = joins.controller if joins else f"{LOOPBACK}:{free_port()}"
        self.cluster = joins.cluster if joins else base64.urlsafe_b64encode(os.urandom(16))[:22]
        listener = f"PLAINTEXT://{self.address}"
        settings = {
            "process.roles": "broker" if joins else "broker,controller",
            "node.id": 2 if joins else 1,
            "controller.quorum.voters": f"1@{self.controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": listener if joins else f"{listener},CONTROLLER://{self.controller}",
            "log.dirs": directory / "data",
            "log.cleaner.dedupe.buffer.size": 2**21,
            "num.partitions": 6,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "group.initial.rebalance.delay.ms": 0,
        }
        directory.mkdir(parents=True)
        file = directory / "server.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        quick = "-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"
        java = [installed("java"), *quick, "-cp", f"{jars()}/*"]
        cluster = f"--cluster-id={self.cluster.decode()}"
        run(*java, "kafka.tools.StorageTool", "format", cluster, "--config", file)
        command = [*java, "kafka.Kafka", file]
        super().__init__(command, directory / "kafka.log", ready=lambda: is_listening(port))

    def start(self, timeout: float = 90) -> "Kafka":
        return super().start(timeout)


if __name__ == "__main__":
    print(jars())
