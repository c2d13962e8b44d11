import json
import os
import shutil

import numpy as np
import optax
import pytest
from PIL import Image

import sunformer
from sunformer.config.files import load_config
from sunformer.data import preprocessors
from sunformer.data.preprocessors import Preprocessor
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.training import snapshot
from sunformer.training.parts import CustomParts

SMALL = {"model.image_size": 8, "model.patch_size": 4, "model.channels": 3, "model.layers": 1}
SMALL |= {"model.width": 16, "model.heads": 2, "train.batch_size": 6, "train.epochs": 15}
GREYS = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
GREYS[0, 0] = 255


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue, dark"]):
        (folder / name).mkdir()
        for number in range(9):
            pixels = rng.integers(100, size=(9 + number, 20, 3)) + 150 * (np.arange(3) == channel)
            Image.fromarray(np.uint8(pixels)).save(folder / name / f"{number}.PNG")
    (folder / "red" / "Thumbs.db").write_bytes(b"\0")
    return folder


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    sunformer.train("pictures", run, overrides=SMALL | {"data.path": str(folder)})
    return run


def predicted(model, data, out, **options):
    sunformer.predict(model, data, out, **options)
    return [json.loads(line) for line in out.read_text().splitlines()]


@pytest.mark.slow
def test_a_folder_and_a_table_of_its_paths_give_the_same(folder, run, tmp_path):
    rows = predicted(run, folder, tmp_path / "a.jsonl")
    assert [x["path"] for x in rows] == sorted(map(str, folder.rglob("*.PNG")))
    assert all(f"/{x['label']}/" in x["path"] for x in rows)
    (tmp_path / "all").symlink_to(folder)
    lines = [f'{n},"all/{x["label"]}/{x["path"][-5:]}","{x["label"]}"' for n, x in enumerate(rows)]
    (table := tmp_path / "a.csv").write_text("\r\n".join(["\ufeffid,Path,label", *lines]))
    scores = sunformer.evaluate(run, folder)
    assert (scores["accuracy"], scores["examples"]) == (1, 27)
    assert sunformer.evaluate(run, table) == scores
    assert sunformer.evaluate(run, table, policy="int8")["accuracy"] == 1
    assert predicted(run, table, tmp_path / "b.jsonl", keep="id")[3]["id"] == "3"


@pytest.mark.slow
def test_an_export_is_fine_tuned_resumed_and_calibrated(folder, run, tmp_path, command):
    sunformer.export(run, base := tmp_path / "base")
    assert sunformer.evaluate(base, folder) == sunformer.evaluate(run, folder)
    settings = {"model.pretrained": str(base), "data.path": str(folder), "model.lora_rank": 2}
    for steps in (2, 4):
        summary = sunformer.train(
            "finetune", tmp_path / "more", overrides=settings | {"train.steps": steps}
        )
    assert summary["val_accuracy"] == 1
    flags = f"--model={run}", f"--data={folder}", f"--out={tmp_path}/p.json", "--dtype=int4"
    assert sunformer.Policy.load(command("calibrate", *flags)["policy"]).rules


def test_transformers_reads_an_export(folder, run, tmp_path):
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_pictures

    sunformer.export(run, tmp_path / "out")
    rows = predicted(run, folder, tmp_path / "a.jsonl")
    want = hub_pictures.probabilities(tmp_path / "out", [x["path"] for x in rows])
    np.testing.assert_allclose([list(x["probabilities"].values()) for x in rows], want, atol=1e-5)


@pytest.mark.hub
def test_a_real_model_gives_transformers_probabilities(tmp_path):
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from sklearn.datasets import load_sample_images

    from third_party import hub_pictures

    name, paths = "google/vit-base-patch16-224", sorted(load_sample_images().filenames)
    (table := tmp_path / "a.csv").write_text("\n".join(["path", *paths]))
    model = sunformer.load_model(name)
    rows, want = (
        predicted(model, table, tmp_path / "a.jsonl"),
        hub_pictures.probabilities(name, paths),
    )
    np.testing.assert_allclose([list(x["probabilities"].values()) for x in rows], want, atol=1e-4)


@pytest.mark.slow
def test_a_picture_is_split_over_the_sequence_axis(folder):
    def step(**mesh):
        settings = SMALL | {"data.path": str(folder), "model.patch_size": 2, "model.layers": 2}
        config = load_config("pictures", settings | {f"mesh.{k}": x for k, x in mesh.items()})
        trainer = (job := prepare(config, parts=CustomParts(optimizer=optax.trace(0)))).trainer()
        batch, stop = trainer.inputs(job.dataset.train, 0)
        state = initial_state(job, trainer)
        loss = trainer.evaluate(state, job.dataset.validation)["loss"]
        return (
            batch,
            loss,
            snapshot.to_arrays(trainer, trainer.step(state, batch, stop)[0]),
        )

    (_, loss, want), (batch, split_loss, got) = step(data=1), step(data=1, sequence=4, tensor=2)
    assert {x.data.shape for x in batch.packing.patches.addressable_shards} == {(6, 6, 12)}
    assert split_loss == pytest.approx(loss, rel=1e-5)
    for name in (name for name in want if "/trace/" in name):
        np.testing.assert_allclose(got[name], want[name], atol=1e-5, err_msg=name)


def with_a_clear_grey():
    wide = np.where(GREYS == 255, 7, GREYS.astype(np.uint16) * 257)
    assert (wide == 7).any()
    return Image.fromarray(wide), {"transparency": 7}


def turned():
    (image := Image.fromarray(np.rot90(GREYS))).getexif()[0x0112] = 6
    return image, {"exif": image.getexif()}


@pytest.mark.parametrize(
    ("make", "suffix"),
    [
        (lambda: (Image.fromarray(GREYS), {}), "png"),
        (lambda: (Image.fromarray(GREYS).convert("P"), {}), "gif"),
        (lambda: (Image.fromarray(GREYS).convert("CMYK"), {}), "tiff"),
        (lambda: (Image.fromarray(GREYS.astype(np.uint16) * 257), {}), "png"),
        (lambda: (Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), {}), "png"),
        (lambda: (Image.fromarray(GREYS.astype(np.uint16) * 257), {}), "pgm"),
        (with_a_clear_grey, "png"),
        (turned, "png"),
        (turned, "tiff"),
    ],
)
def test_every_kind_of_file_gives_what_a_viewer_shows(make, suffix, tmp_path):
    image, options = make()
    image.save(path := tmp_path / f"a.{suffix}", **options)
    np.testing.assert_array_equal(
        Preprocessor({}, 8, 8, 3).read(str(path)).reshape(3, 8, 8), [GREYS] * 3
    )


def test_the_shorter_side_is_scaled_and_the_middle_cut_out(tmp_path):
    Image.fromarray(np.pad(GREYS, [(0, 0), (5, 5)]).repeat(2, 0).repeat(2, 1)).save(
        tmp_path / "a.png"
    )
    settings = {"size": {"shortest_edge": 8}, "do_center_crop": True, "crop_size": 8, "resample": 0}
    preprocessor = Preprocessor(settings | {"image_mean": [0.25], "image_std": 2}, 8, 8, 1)
    got = preprocessor.normalized(preprocessor.read(str(tmp_path / "a.png"))[None])
    np.testing.assert_allclose(got[0, 1], (GREYS.ravel() / 255 - 0.25) / 2, atol=1e-6)


def test_tiffs_of_other_numbers(tmp_path):
    read, path = Preprocessor({}, 8, 8, 1).read, str(tmp_path / "a.tif")
    Image.fromarray(GREYS).convert("RGB").convert("LAB").save(path)
    np.testing.assert_allclose(read(path).astype(int).reshape(8, 8), GREYS, atol=2)
    for dtype in (np.int32, np.float32):
        Image.fromarray(GREYS.astype(dtype)).save(path)
        with pytest.raises(sunformer.UserError, match=r"a\.tif holds numbers of unknown range"):
            read(path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": 8, "image_std": [0.2, 0.3, 0.4]}),
        ("ViT", {"size": 11, "default_to_square": False, "do_center_crop": True, "crop_size": 8}),
        ("DeiT", {"crop_size": 8}),
    ],
)
def test_pixels_are_those_of_transformers(kind, settings, tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the extra `peers`")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 61, 3), dtype="u1"))
    image.save(path := str(tmp_path / "a.png"))
    theirs = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    for stored in (
        settings | {"feature_extractor_type": f"{kind}FeatureExtractor"},
        theirs.to_dict(),
    ):
        ours = Preprocessor(json.loads(json.dumps(stored)), 8, 8, 3)
        got = ours.normalized(ours.read(path)[None])[0, 1]
        np.testing.assert_allclose(got, np.ravel(theirs(image)["pixel_values"]), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"image_processor_type": "CLIPImageProcessor"}, "CLIP"), ({"crop_pct": 0.9}, "crop_pct")],
)
def test_other_preparations_are_refused(settings, named):
    with pytest.raises(sunformer.UserError, match=f"{named}.* is not supported"):
        Preprocessor(settings, 8, 8, 3)


def test_classes_may_be_links_and_names_any_bytes(folder, run, tmp_path):
    (data := tmp_path / "data").mkdir()
    for each in folder.iterdir():
        (data / each.name).symlink_to(each)
    (data / "labels.csv").write_text("path,label")
    assert sunformer.evaluate(run, data) == sunformer.evaluate(run, folder)
    (data / "labels.csv").write_text("path,label\nred/0.PNG,green")
    with pytest.raises(sunformer.UserError, match=r"labels\.csv names these pictures"):
        sunformer.evaluate(run, data)
    shutil.copy(folder / "red/0.PNG", odd := tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert predicted(run, odd, tmp_path / "a.jsonl")[0]["path"] == str(odd)


@pytest.mark.parametrize(("other", "sizes"), [("val", (27, 9)), ("test", (25, 2))])
def test_folders_of_splits_are_no_classes(folder, run, tmp_path, command, other, sizes):
    shutil.copytree(folder, tmp_path / "train")
    shutil.copytree(folder / "red", tmp_path / ("val/red" if other == "val" else "test"))
    job = prepare(load_config("pictures", SMALL | {"data.path": str(tmp_path)}))
    assert job.architecture.labels == ("blue, dark", "green", "red")
    assert (len(job.dataset.train.members), len(job.dataset.validation.members)) == sizes
    counts = dict.fromkeys(job.architecture.labels, 9)
    assert command("data", tmp_path) == {"pictures": 27, "labels": counts}
    with pytest.raises(sunformer.UserError, match="holds the splits"):
        sunformer.evaluate(run, tmp_path)


def test_a_class_may_be_named_train_and_two_levels_of_folders_are_refused(folder, tmp_path):
    for old, new in (("red", "train"), ("green", "test"), ("red", "car")):
        shutil.copytree(folder / old, tmp_path / "a" / new)
    job = prepare(load_config("pictures", SMALL | {"data.path": str(tmp_path / "a")}))
    assert job.architecture.labels == ("car", "test", "train")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(sunformer.UserError, match="either level could be the classes"):
        prepare(load_config("pictures", SMALL | {"data.path": str(tmp_path)}))


@pytest.mark.parametrize("size", [0, 30, 70])
def test_a_damaged_picture_is_named(folder, run, tmp_path, size):
    (tmp_path / "cut.png").write_bytes((folder / "red/0.PNG").read_bytes()[:size])
    with pytest.raises(sunformer.UserError, match=r"cut\.png cannot be read as a picture"):
        sunformer.predict(run, tmp_path, tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_other_mistakes_are_named(folder, run, tmp_path, text_file, monkeypatch):
    for data, message in [(folder / "red", r"0\.PNG has no label"), (text_file, "has no pictures")]:
        with pytest.raises(sunformer.UserError, match=message):
            sunformer.train("pictures", tmp_path / "a", overrides={"data.path": str(data)})
    with pytest.raises(sunformer.UserError, match="cannot generate text"):
        sunformer.generate(sunformer.load_model(run), "a")
    monkeypatch.setattr(preprocessors, "MAX_PIXELS", 200)
    with pytest.raises(sunformer.UserError, match=r"2\.PNG has more than 200 pixels"):
        sunformer.evaluate(run, folder)
