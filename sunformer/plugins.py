"""A user's own objects, which a config names as `module:name`, and whose code may be imported.

`load_plugin` imports what it is given. So whatever reads a reference from a stored run, which may
come from anyone, first calls `require_trust`.
"""

import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sunformer.errors import UserError
from sunformer.files import cache_folder, write_atomically

TRUST = "SUNFORMER_TRUST"  # names of modules, with commas between
# These settings name an object whose type is checked before it is used, and these one to call.
_CHECKED = (
    "task",
    "model.block",
    "kernels.backend",
    "kernels.attention_backend",
    "kernels.product_backend",
)
_CALLED = (
    "model.module",
    "data.arrays",
    "data.validation_arrays",
    "train.objective",
    "train.trainable",
    "optimizer.name",
    "optimizer.collective",
    "precision.rule",
)
_LABEL = "from Python: "  # begins what stands for a part that was passed, and is never imported
_allowed: set[str] = set()  # references that the user has named or trusted, until they are imported


def load_plugin(field: str, reference: str, *methods: str) -> Any:
    """Imports `module:name`. With `methods`, it must have them, and a class is instantiated."""
    module, _, name = reference.partition(":")
    if not module or not name or reference.startswith(_LABEL):
        raise UserError(f"{field} must look like module:name, got {reference!r}")
    # The installed command does not look in the working folder, as `python -m` does.
    if module not in sys.modules and os.curdir not in sys.path:
        sys.path.append(os.curdir)
    try:
        found = getattr(importlib.import_module(module), name)
        plugin = found() if methods and isinstance(found, type) else found
    except (ImportError, AttributeError, TypeError) as error:
        if module == "__main__" and isinstance(error, AttributeError):
            raise UserError(
                f"{field}={reference!r} was defined in a script or a notebook: define or import "
                f"{name} in this one too. For commands, train with it from a module of its own"
            ) from None
        raise UserError(f"{field}={reference!r} cannot be loaded: {error}") from None
    _allowed.discard(reference)
    if not all(hasattr(plugin, method) for method in methods):
        raise UserError(f"{field}={reference!r} needs the methods {' and '.join(methods)}")
    return plugin


def references(settings: Mapping[str, object]) -> dict[str, str]:
    """Picks out the `module:name` values of settings, which are by dotted name."""
    found = {}
    for field in (*_CHECKED, *_CALLED):
        value = settings.get(field)
        if isinstance(value, str) and ":" in value and not value.startswith(_LABEL):
            found[field] = value
    return found


def allow(settings: Mapping[str, object]) -> None:
    """Notes the references that the user gave, so that a stored run may use them too."""
    _allowed.update(references(settings).values())


def require_trust(settings: Mapping[str, object], workdir: Path) -> None:
    """Refuses a stored run's references to code that the user has not chosen. Imports nothing."""
    for field, reference in references(settings).items():
        module = reference.partition(":")[0]
        if not (
            reference in _allowed
            or _is_listed(module)
            or _is_imported_by_user(field, module)
            or _receipt(reference, workdir).exists()
        ):
            raise UserError(
                f"{workdir} has {field}={reference!r}, which would run the code of the module "
                f"{module!r}; if you trust that, import it first or set {TRUST}={module}"
            )


def load_if_trusted(field: str, reference: str) -> Any:
    """Imports a `module:name` that a file gives, if the user has imported or listed the module."""
    module = reference.partition(":")[0]
    if not (_is_listed(module) or _is_imported_by_user(field, module)):
        raise UserError(
            f"the {field} {reference!r} would run the code of the module {module!r}; if you trust "
            f"that, import it first or set {TRUST}={module}"
        )
    return load_plugin(field, reference)


def _is_listed(module: str) -> bool:
    listed = (name.strip() for name in os.environ.get(TRUST, "").split(","))
    return any(name and f"{module}.".startswith(f"{name}.") for name in listed)


def remember(settings: Mapping[str, object], workdir: Path) -> None:
    """Records in the user's cache that they trained this workdir with these references."""
    for reference in references(settings).values():
        with contextlib.suppress(OSError):  # then later commands ask for trust
            write_atomically(_receipt(reference, workdir), reference)


def _receipt(reference: str, workdir: Path) -> Path:
    """Returns the path of the file that records trust in a reference.

    It is for one workdir and one source file, so not for a module of that name in another folder.
    """
    package = reference.partition(":")[0].partition(".")[0]
    spec = None
    with contextlib.suppress(ValueError):  # no name, or __main__
        spec = importlib.util.find_spec(package)
        spec = spec or importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())])
    places = []
    if spec:
        places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    key = [reference, str(workdir.resolve()), sorted({os.path.realpath(x) for x in places})]
    return cache_folder("trusted") / hashlib.sha256(ascii(key).encode()).hexdigest()


def _is_imported_by_user(field: str, module: str) -> bool:
    """Returns whether the user has imported the module, which counts as trusting it.

    Python and the installed packages are imported unasked, so a run may not call into them.
    """
    if module not in sys.modules:
        return False
    package = module.partition(".")[0]
    if field in _CHECKED or (field, package) == ("optimizer.name", "optax"):
        return True
    file = getattr(sys.modules[module], "__file__", None)
    if file is None:  # a notebook's __main__, or built in
        return package not in sys.stdlib_module_names
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders = [Path(x).resolve() for x in installed] + [Path(__file__).resolve().parent]
    return not any(Path(file).resolve().is_relative_to(folder) for folder in folders)
