"""Each engine's copy of a model, and the settings that it is tried with."""

import dataclasses
import functools
import importlib.util
import itertools
import logging
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

import sunformer
from experiments.contender import Maker, of_call
from experiments.processes import workers
from third_party import engines, openvino_engine

log = logging.getLogger("sunformer")

Makers = dict[str, Maker]  # by "engine: settings"
_SHARES = (1, 32), (1, 128), (engines.CORES, 32)  # batches at once, and texts in each
# For each engine that is a library: a package that shows it is installed, and our extra with it.
_PACKAGES = {
    "ctranslate2": ("ctranslate2", "engines"),
    "onnxruntime": ("onnxruntime", "engines"),
    "openvino": ("openvino_genai", "openvino"),
}
ENGINES = tuple(_PACKAGES)


@dataclasses.dataclass(frozen=True)
class Peers:
    """An engine that is not installed is left out, with a warning."""

    folder: Path
    llama_cpp: dict[str, Path]  # the bin folder of each build, by its label
    libraries: Collection[str] = ENGINES

    def decoding(self, name: str, prompts: np.ndarray, count: int) -> Makers:
        found = Makers()
        if self._has("ctranslate2"):
            path = self._kept(name, "ct2", engines.convert_for_ctranslate2)
            found["CTranslate2"] = _maker(engines.ctranslate2_decoding, path, prompts, count)
        if self._has("onnxruntime"):
            path = self._kept(name, "onnx", functools.partial(engines.convert_for_onnx, "decoder"))
            found["ONNX Runtime"] = _maker(engines.onnx_decoding, path, prompts, count)
        if self._has("openvino"):
            convert = functools.partial(openvino_engine.convert_generator, "next_token")
            path = self._kept(name, "openvino", convert)
            for settings in openvino_engine.DECODING_SETTINGS:
                load = openvino_engine.decoding, path, prompts, count, *settings
                found[f"OpenVINO: {', '.join(settings)}"] = _maker(*load)
        for label, tools in self.llama_cpp.items():
            path = self._kept(name, "gguf", _in_q8_0)
            call = functools.partial(engines.llama_cpp_decoding, tools, path, prompts, count)
            found[f"llama.cpp, {label}"] = functools.partial(of_call, call, times_itself=True)
        if not self.llama_cpp:
            log.warning("llama.cpp is not on the PATH, so it is left out")
        return found

    def sentences(self, name: str, spec: str, texts: list[str]) -> Makers:
        found = self._in_batches(engines.ctranslate2_sentences, name, spec, texts)
        for batch in (8, 32) * self._has("onnxruntime"):
            path = self._kept(name, "onnx", functools.partial(engines.convert_for_onnx, "encoder"))
            found[f"ONNX Runtime: {batch}"] = _maker(
                engines.onnx_sentences, path, spec, texts, batch
            )
        if self._has("openvino"):
            convert = functools.partial(openvino_engine.convert_classifier, spec, texts)
            path = self._kept(name, "openvino", convert)
            found |= _openvino_in_batches((8, 32), openvino_engine.sentences, path, spec, texts)
        return found

    def translation(self, name: str, spec: str, texts: list[str], count: int) -> Makers:
        found = self._in_batches(engines.ctranslate2_translation, name, spec, texts, count)
        if self._has("openvino"):
            convert = functools.partial(openvino_engine.convert_generator, "seq2seq")
            path = self._kept(name, "openvino", convert)
            found |= _openvino_in_batches(
                (32,), openvino_engine.translation, path, spec, texts, count
            )
        return found

    def _has(self, engine: str) -> bool:
        return engine in self.libraries and _is_installed(*_PACKAGES[engine])

    def _in_batches(self, load: Callable[..., engines.Run], name: str, *work: object) -> Makers:
        if not self._has("ctranslate2"):
            return {}
        path = self._kept(name, "ct2", engines.convert_for_ctranslate2)
        return {
            f"CTranslate2: {n} × {size}": _maker(load, path, *work, n, size) for n, size in _SHARES
        }

    def _kept(self, name: str, kind: str, convert: Callable[[str, Path], None]) -> Path:
        path = self.folder / f"{name.replace('/', '--')}.{kind}"
        return converted(path, functools.partial(convert, name))


def converted(path: Path, convert: Callable[[Path], None]) -> Path:
    """Returns `path`, which `convert` writes in another process unless it is there already."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch, workers() as pool:
            pool.submit(convert, made := Path(scratch, path.name)).result()
            made.rename(path)
    return path


@functools.cache
def _is_installed(package: str, extra: str) -> bool:
    if not (found := importlib.util.find_spec(package)):
        log.warning("%s is not installed, so it is left out; see the extra `%s`", package, extra)
    return bool(found)


def _maker(load: Callable[..., engines.Run], *arguments: object) -> Maker:
    return functools.partial(of_call, functools.partial(load, *arguments))


def _openvino_in_batches(
    sizes: tuple[int, ...], load: Callable[..., engines.Run], *work: object
) -> Makers:
    """Tries the largest batch on all cores together, and each size with a stream for each core."""
    shares = [(1, max(sizes)), *((engines.CORES, size) for size in sizes)]
    return {
        f"OpenVINO: {n} × {size}, {precision}": _maker(load, *work, n, size, precision)
        for (n, size), precision in itertools.product(shares, ("f32", "bf16"))
    }


def _in_q8_0(name: str, out: Path) -> None:
    sunformer.export(name, folder := out.with_name("exported"), format="gguf", quantize="Q8_0")
    (folder / "model.gguf").rename(out)
