"""An environment for Harbor: `harbor run --env sandbox.integrations.harbor:TaskEnvironment --ek policy=FILE`.

A task's files are untrusted. They choose the image, and can otherwise only narrow the user's policy.
"""

import fnmatch
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_network
from pathlib import Path
from typing import Any

from pydantic import Field

from sandbox import AsyncSandbox, Policy, PolicyError, SandboxError
from sandbox.integrations.adapter import (
    SHELL,
    needs_extra,
    notes,
    policy_from,
    replaced,
    start_on_empty_workspace,
)
from sandbox.integrations.task_images import REPOSITORY, BuildMode, find_engine, image_of

with needs_extra("harbor"):
    from harbor.environments import definition
    from harbor.environments.base import BaseEnvironment, ExecResult
    from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.task.config import NetworkMode, NetworkPolicy, TaskOS
    from harbor.models.trial.config import ResourceMode
    from harbor.models.trial.paths import EnvironmentPaths

# [HOST[:PORT]/]NAME[:TAG][@DIGEST]. Anything else, such as an archive's path, would let a task name a file of the host.
_IMAGE_NAME = re.compile(
    r"(\w[\w.-]*(:\d+)?/)?\w[\w.-]*(/\w[\w.-]*)*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?", re.ASCII
)
_HOST_OF_RULE = re.compile(r"(?:\S+ )?\[?([\d.]+/\d+|(?<=\[)[^\]]+|[^:/]+)")
_MAX_SCREENED_FILE = 1 << 20


class TaskOptions(EnvironmentOptions):
    policy: Path | None = Field(None, description="A TOML file with the sandbox's policy.")
    build: BuildMode | None = Field(
        None,
        description="Let Docker or Podman build a task's Dockerfile, outside the sandbox and its policy. "
        "Offline, its RUN steps have no network.",
    )


class TaskEnvironment(BaseEnvironment):
    """The task's image, with a writable root. Nothing of the host is mounted: Harbor copies the logs out."""

    options_model = TaskOptions
    options: TaskOptions

    def __init__(self, *args: Any, policy: Policy | str | Path | None = None, **kwargs: Any) -> None:
        self._policy, self._cleanup = policy_from(policy), AsyncExitStack()
        self._started: AsyncSandbox | None = None
        self._placeholders: dict[str, str] = {}
        self._rules: set[str] = set()
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "sandbox-first"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        policy_from((kwargs or {}).get("policy"))

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    async def start(self, force_build: bool) -> None:
        await self.stop(delete=True)
        self._check_task()
        policy = self._narrowed_policy()
        policy = replaced(policy, image=(image := await self._image(force_build)))
        try:
            self._started = await start_on_empty_workspace(policy, self._cleanup)
            self.logger.debug(f"sandbox: run {self._box.id}, on {image}")
            self._rules = set(policy.network.allow)
            for name in filter(os.environ.get, policy.secrets):
                self._placeholders[os.environ[name]] = await self._run_script(f'printf %s "${name}"')
            paths = EnvironmentPaths()
            await self._run_script('mkdir -p "$1"', self._workdir)
            await self._run_script(
                'mkdir -p "$@" && chmod 777 "$@"', paths.agent_dir, paths.verifier_dir, paths.artifacts_dir
            )
            await self._upload_environment_dir_after_start()
        except BaseException as error:
            await self.stop(delete=True)
            if isinstance(error, SandboxError) and REPOSITORY in image and not await find_engine():
                raise SandboxError(
                    f"{error}\nto build the task's Dockerfile, Docker or Podman must be running"
                ) from None
            raise

    async def stop(self, delete: bool) -> None:
        """Nothing is kept either way."""
        self._started = None
        await self._cleanup.aclose()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if (user := self._resolve_user(user)) is None and self._box.image:
            user = self._box.image.user or None
        result = await self._box.run(
            [*SHELL, self._without_secrets(command)],
            text=True,
            cwd=os.path.join(self._workdir, cwd or ""),
            env={name: self._without_secrets(value) for name, value in (self._merge_env(env) or {}).items()},
            timeout=timeout_sec or None,
            user=user,
        )
        if (
            result.exit_code == 126
        ):  # If the user cannot be had, the trial must not count as the agent's failure.
            await self._run_script(":", user=user)
        if added := notes(result):  # Harbor discards the output of a solution and of a verifier.
            self.logger.warning(added.strip())
        if callback := self._output_callback():
            await callback(result.stdout, "stdout")
            await callback(result.stderr + added, "stderr")
        if result.timed_out:
            raise RuntimeError(
                f"Command timed out after {timeout_sec or self._policy.limits.timeout} seconds"
            )
        return ExecResult(stdout=result.stdout, stderr=result.stderr + added, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if self._placeholders and os.path.getsize(source_path) <= _MAX_SCREENED_FILE:
            text = os.fsdecode(Path(source_path).read_bytes())  # Such as an agent's login file.
            if (screened := self._without_secrets(text)) != text:
                return await self._box.write_file(self._inside(target_path), os.fsencode(screened))
        return await self._box.upload(source_path, self._inside(target_path))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._box.upload(f"{source_dir}/.", f"{self._inside(target_dir)}/")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await self._box.download(self._inside(source_path), target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # In a folder that exists, a download leaves out names such as .git and .claude.
        (target := Path(target_dir)).mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            target.rmdir()
        try:
            await self._box.download(f"{self._inside(source_dir)}/.", target)
        finally:
            target.mkdir(exist_ok=True)

    @property
    def _box(self) -> AsyncSandbox:
        if not self._started:
            raise SandboxError("this environment is not running")
        return self._started

    @property
    def _workdir(self) -> str:
        image = self._box.image
        return os.path.join("/", self.task_env_config.workdir or (image and image.workdir) or "")

    def _inside(self, path: str) -> str:
        return os.path.join(self._workdir, path)

    async def _run_script(
        self, script: str, *words: str | os.PathLike[str], user: str | int | None = None
    ) -> str:
        result = await self._box.run(["/bin/sh", "-c", script, "sh", *words], text=True, cwd="/", user=user)
        if result.exit_code:
            raise SandboxError(f"cannot run the task: {result.stderr.strip()!r:.500}")
        return result.stdout

    def _without_secrets(self, text: str) -> str:
        """Harbor hands an agent its API key. If that is one of the policy's secrets, the agent gets the placeholder."""
        for secret in sorted(self._placeholders, key=len, reverse=True):
            text = text.replace(secret, self._placeholders[secret])
        return text

    def _validate_definition(self) -> None:
        """Left to `start`, where a refusal ends one trial. Harbor calls this where it would end the whole job."""

    _validate_gpu_support = _validate_tpu_support = _validate_windows_support = _validate_definition

    def _check_task(self) -> None:
        if self.task_env_config.gpus or self.task_env_config.tpu or self.os != TaskOS.LINUX:
            raise PolicyError("the task needs a GPU, a TPU or Windows, which a sandbox does not have")
        folder, image = self.environment_dir, self.task_env_config.docker_image
        if (folder / definition.COMPOSE_FILE_NAME).exists():
            raise PolicyError(
                f"a sandbox runs one image, so it cannot run {folder / definition.COMPOSE_FILE_NAME}"
            )
        definition.require_agent_environment_definition(folder, docker_image=self._policy.image or image)
        for path in (
            folder,
            folder / definition.DOCKERFILE_NAME,
        ):  # Harbor checks the tests and the solution.
            if not path.resolve().is_relative_to(folder.parent.resolve()):
                raise PolicyError(f"{path} is a symlink that leads out of the task, to the host's files")
        if image and not _IMAGE_NAME.fullmatch(image):
            raise PolicyError(f"the task's docker_image, {image!r:.200}, is not an image's name")
        if self._host_mounts:
            raise PolicyError(
                "mounts are not supported; name the folder in the policy's filesystem.read or write"
            )
        if self._policy.user:
            raise PolicyError("Harbor chooses the user of each command, so leave `user` out of the policy")
        # Harbor fills in ${NAME} from the host's environment, for the image, the solution and the verifier.
        files = (above / "task.toml" for above in folder.parents)  # A step's folder lies deeper in the task.
        configs = [tomllib.loads(file.read_text()) for file in files if file.is_file()]
        for name in _host_variables([configs, {"env": self.task_env_config.env}]):
            granted = (*self._policy.env.keep, *self._policy.secrets)
            if name in os.environ and not any(fnmatch.fnmatchcase(name, pattern) for pattern in granted):
                raise PolicyError(
                    f"the task asks for the host's variable {name!r}\n"
                    "to allow it, name it in the policy, under secrets or env.keep"
                )

    def _narrowed_policy(self) -> Policy:
        policy, limits = self._policy, self._policy.limits
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        megabytes = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        wanted = {"cpus": (cpus, limits.cpus), "memory": (megabytes and megabytes << 20, limits.memory)}
        policy = replaced(
            policy,
            limits={key: min(filter(None, values)) for key, values in wanted.items() if any(values)},
            # The workspace is unused, and must not cover the image's own folders.
            filesystem={"writable_root": True, "workspace_at": "/.workspace", "read_only": True},
        )
        if policy.backend == "auto" and sys.platform == "linux":  # An image alone would choose Docker.
            policy = replaced(policy, backend="bubblewrap")
        phases = [self.network_policy, *self._phase_network_policies]
        if all(phase.network_mode == NetworkMode.PUBLIC for phase in phases):
            return policy
        if self._finds_rules:
            raise PolicyError(
                "this task restricts the network, which takes a policy that lists its hosts under network.allow\n"
                "leave out profiles, servers, and the network's observe, registries and remotes"
            )
        return replaced(policy, network={"allow": self._rules_for(self.network_policy)})

    @property
    def _finds_rules(self) -> bool:
        """Whether the policy allows hosts that `network.allow` does not show, and that a task could not close."""
        policy, network = self._policy, self._policy.network
        return bool(
            policy.profiles or policy.servers or network.observe or network.registries or network.remotes
        )

    def _rules_for(self, wanted: NetworkPolicy) -> list[str]:
        """Always some of the user's own rules. Even a name that their wildcard covers would open private addresses."""
        network = self._policy.network
        hosts = {rule: _HOST_OF_RULE.findall(rule)[0] for rule in network.allow if rule not in network.deny}
        if wanted.network_mode == NetworkMode.PUBLIC:
            return list(hosts)
        for entry in wanted.allowed_hosts:
            if not any(_lies_within(host, entry) for host in hosts.values()):
                self.logger.warning(
                    f"sandbox: the task asks for {entry}, but no rule in network.allow names it"
                )
        return [
            rule
            for rule, host in hosts.items()
            if any(_lies_within(host, entry) for entry in wanted.allowed_hosts)
        ]

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        if self._finds_rules:
            raise PolicyError(
                "this policy finds rules by itself, so its network cannot be restricted after the start"
            )
        rules = set(self._rules_for(network_policy))
        if added_or_removed := rules ^ (self._rules - set(self._policy.network.deny)):
            await self._box.update(allow=sorted(rules - self._rules), remove=sorted(added_or_removed - rules))
        self._rules = rules

    async def _image(self, force_build: bool) -> str:
        folder, prebuilt = self.environment_dir, self.task_env_config.docker_image
        if self._policy.image:
            return self._policy.image
        if prebuilt and definition.should_use_prebuilt_docker_image(
            folder, docker_image=prebuilt, force_build=force_build
        ):
            return prebuilt
        return await image_of(folder, self.options.build, rebuild=force_build)


def _lies_within(host: str, entry: str) -> bool:
    """Each is a name, a wildcard, an address or a range."""
    try:
        inner, outer = ip_network(host), ip_network(entry)
    except ValueError:
        return fnmatch.fnmatchcase(host, entry)
    return inner.network_address in outer and inner.broadcast_address in outer


def _host_variables(value: object, is_filled_in: bool = False) -> Iterator[str]:
    if isinstance(value, str) and is_filled_in:
        yield from re.findall(r"\$\{([^}:]+)", value)
    elif isinstance(value, list):
        for item in value:
            yield from _host_variables(item, is_filled_in)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _host_variables(item, is_filled_in or key in ("env", "headers"))
