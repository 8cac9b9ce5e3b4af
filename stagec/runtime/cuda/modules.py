"""A program's kernels, which each GPU loads on first use."""

from __future__ import annotations

from dataclasses import dataclass, field

from stagec.errors import DeviceError
from stagec.runtime.cuda.interface import DeviceCode, Driver, Handle
from stagec.runtime.cuda.launches import KernelLaunch
from stagec.runtime.cuda.lifetime import release_with
from stagec.runtime.target import GpuTarget


class LoadedModule:
    """Kernels on one GPU, for as long as this object lives."""

    def __init__(self, driver: Driver, code: DeviceCode) -> None:
        self._driver, self._module = driver, driver.load(code)
        self._functions: dict[str, Handle] = {}
        release_with(self, driver.unload, self._module)

    def function(self, launch: KernelLaunch) -> Handle:
        if launch.symbol not in self._functions:
            if launch.shared_bytes > (most := self._driver.properties.shared_bytes):
                raise DeviceError(
                    f"a kernel needs {launch.shared_bytes} bytes of shared memory, and the "
                    f"{self._driver.properties.name} has {most}; compile the program for its "
                    f"own arch, {self._driver.properties.arch}"
                )
            found = self._driver.function(self._module, launch.symbol, launch.shared_bytes)
            self._functions[launch.symbol] = found
        return self._functions[launch.symbol]


@dataclass(frozen=True, eq=False, repr=False)
class GpuCode:
    """What all programs with one cache key share."""

    target: GpuTarget
    code: DeviceCode
    _loaded: dict[Driver, LoadedModule] = field(default_factory=dict)

    def check_runs_on(self, driver: Driver) -> None:
        name, arch = driver.properties.name, driver.properties.arch
        if obstacle := self.target.obstacle_on(arch):
            raise DeviceError(
                f"the program cannot run on the {name}: {obstacle}; compile or export it for {arch}"
            )

    def load(self, driver: Driver) -> LoadedModule:
        """Threads that race here each load the code, and then all use the first one's."""
        if driver not in self._loaded:
            self._loaded.setdefault(driver, LoadedModule(driver, self.code))
        return self._loaded[driver]
