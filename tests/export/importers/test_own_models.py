import json

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from drawn import blob, write_set
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.transforms import v2

from edge_uq import Method, Predictor, UsageError
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.calibration.fitting.recalibrate import calibrate
from edge_uq.errors import DataError, ExportError
from edge_uq.export import export, write_standalone
from edge_uq.sampling.masks import draw_masks
from edge_uq.views import ViewRanges, plain_view, render

CLASSES = ["nv", "mel", "bkl"]
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
OPTIONS = {"classes": CLASSES, "size": 32, "mean": MEAN, "std": STD}
SQUARE = blob("nv", 1, 32)


class Handwritten(nn.Module):
    def __init__(self, middle=None, last=None):
        super().__init__()
        relu = nn.ReLU()
        self.early = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), relu, nn.Conv2d(8, 8, 3, 2, 1), relu)
        self.middle = middle or nn.Dropout2d(0.3)
        self.late, self.last = nn.Conv2d(8, 12, 3, 2, 1), last or nn.Linear(12, 3)

    def forward(self, images):
        maps = self.late(self.middle(self.early(images))).relu()
        return self.last(functional.dropout(maps.view(images.shape[0], 12, -1).mean(2), 0.2, self.training))


class Does(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def forward(self, maps):
        return self.work(maps, self.training)


def planes(square, mean=MEAN, std=STD):
    return torch.tensor((square / 255 - mean) / std, dtype=torch.float32).permute(2, 0, 1)[None]


def alive(module, size=32):
    """With batch statistics that fit, so that an untrained network's answer depends on its input."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum, layer.eps = 1, 1e-2
    with torch.no_grad():
        module.train()(torch.cat([planes(blob(label, seed, size)) for label in CLASSES for seed in range(6)]))
    return module.eval()


def probabilities(bundle, square=SQUARE):
    return list(Predictor(bundle).predict(square, method="single").raw_probabilities.values())


def own_answer(module, inputs):
    with torch.no_grad():
        return module.eval()(inputs).softmax(1)[0].numpy()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mobilenet_v3():
    """torchvision starts this head so near to zero that a mask would hardly move the logits."""
    module = torchvision.models.mobilenet_v3_small(num_classes=3)
    nn.init.normal_(module.classifier[-1].weight, std=0.2)
    return module


NETWORKS = {
    "efficientnet_b0": (
        lambda: timm.create_model("efficientnet_b0", num_classes=3, drop_rate=0.2, drop_path_rate=0.2),
        1,
    ),
    "resnet18": (lambda: timm.create_model("resnet18", num_classes=3, drop_rate=0.2), 1),
    "vit": (lambda: timm.create_model("test_vit", num_classes=3, img_size=64, drop_rate=0.2, proj_drop_rate=0.1), 19),
    "mobilenet_v3": (mobilenet_v3, 1),
    "handwritten": (Handwritten, 2),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_same_masks_give_pytorchs_own_logits(name, tmp_path, monkeypatch, build_plan):
    make, count = NETWORKS[name]
    module, square = alive(make(), 64), blob("mel", 1, 64)
    bundle = export(module, tmp_path / "out", **OPTIONS | {"size": 64})
    specs = bundle.manifest.networks[0].masks
    found = Predictor(bundle.folder).sampler.draw(square, [Method.DROPOUT], 4).samples[Method.DROPOUT]

    masks = iter(torch.from_numpy(draw_masks(spec, layer, np.arange(4), 0, True)) for layer, spec in enumerate(specs))
    for function in ("dropout", "dropout2d"):
        monkeypatch.setattr(functional, function, lambda x, p, *_, **__: x * next(masks) if p else x)
    with torch.no_grad():
        view = render(square, plain_view(bundle.manifest.views))[0]
        expected = module(planes(view).repeat(4, 1, 1, 1)).log_softmax(1).numpy()
    np.testing.assert_allclose(np.log(found), expected, atol=1e-4 * max(1, np.abs(expected).max()))
    assert (len(specs), expected.std(axis=0).min() > 1e-3) == (count, True)
    assert build_plan(bundle.folder / "sampler-0.onnx")


def test_what_precedes_the_first_mask_is_in_the_backbone_and_the_module_is_left_alone(tmp_path):
    module = Handwritten().train()
    bundle = export(nn.DataParallel(module), tmp_path / "out", **OPTIONS)
    convolutions = [
        sum(node.op_type == "Conv" for node in onnx.load(bundle.folder / f"{part}-0.onnx").graph.node)
        for part in ("backbone", "head")
    ]
    assert (convolutions, module.training) == ([2, 1], True)
    assert bundle.manifest.networks[0].provenance["stages"] == "early.1 early"


@pytest.mark.parametrize(
    ("work", "shape"),
    [
        (lambda maps, training: functional.dropout(maps, 0.5) if training else maps, (8, 8, 8)),
        (lambda maps, training: (functional.dropout2d(maps, 0.5, training, inplace=True), maps)[1], (8, 1, 1)),
        (lambda m, training: functional.scaled_dot_product_attention(m, m, m, dropout_p=0.5 * training), (8, 8, 8)),
    ],
    ids=["only in training", "in place", "in attention"],
)
def test_dropout_that_hides_is_kept(work, shape, tmp_path):
    module = Handwritten(Does(work), nn.Linear(12, 3))
    bundle = export(module, tmp_path / "out", **OPTIONS)
    assert [(spec.shape, spec.rate) for spec in bundle.manifest.networks[0].masks] == [(shape, 0.5), ((12,), 0.2)]
    assert "mask_0" in {name for node in onnx.load(bundle.folder / "head-0.onnx").graph.node for name in node.input}
    assert probabilities(bundle.folder) == pytest.approx(own_answer(module, planes(SQUARE)), abs=1e-5)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(64, 2, 0.1, batch_first=True)

    def forward(self, maps):
        return self.attention(*[maps.flatten(2)] * 3)[0].view_as(maps)


@pytest.mark.parametrize(
    ("middle", "cause"),
    [
        (nn.AlphaDropout(0.1), r"middle \(AlphaDropout\).*not a plain multiplication"),
        (Does(lambda maps, _: maps + torch.randn_like(maps)), r"middle \(Does\).*random"),
        (Does(lambda maps, _: maps if maps.sum() > 0 else -maps), r"middle \(Does\).*depends on the values"),
        (Does(lambda maps, _: maps.digamma().nan_to_num().tanh()), r"middle \(Does\).*digamma"),
        (
            Does(lambda maps, _: functional.dropout(maps.transpose(0, 1)).transpose(0, 1)),
            r"middle \(Does\).*first axis",
        ),
        (Attends(), r"middle.attention \(MultiheadAttention\)"),
        (nn.Linear(5, 5), r"middle \(Linear\) fails on images of 32x32 px"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_its_layer(middle, cause, tmp_path):
    with pytest.raises(ExportError, match=f"layer {cause}"):
        export(Handwritten(middle), tmp_path / "out", **OPTIONS)
    assert not list(tmp_path.iterdir())


def test_dropout_that_cannot_be_kept_does_not_stop_tta(tmp_path):
    bundle = export(Handwritten(nn.AlphaDropout(0.1)), tmp_path / "out", method="tta", **OPTIONS)
    assert (bundle.manifest.methods, bundle.manifest.networks[0].masks) == (("tta", "single"), ())


@pytest.mark.parametrize("as_onnx", [False, True])
@pytest.mark.parametrize(
    ("ending", "outputs"), [(nn.Softmax(1), 3), (nn.LogSoftmax(1), 3), (nn.Identity(), 1), (nn.Sigmoid(), 1)]
)
def test_probabilities_and_one_output_for_two_classes_are_understood(ending, outputs, as_onnx, tmp_path):
    module = Handwritten(last=nn.Sequential(nn.Linear(12, outputs), ending)).eval()
    if as_onnx:
        torch.onnx.export(module, (planes(SQUARE),), tmp_path / "own.onnx", verbose=False)
    options = OPTIONS | {"classes": CLASSES[: max(outputs, 2)], "method": "single", "channels": "bgr"}
    found = probabilities(export(tmp_path / "own.onnx" if as_onnx else module, tmp_path / "out", **options).folder)
    module.last[1] = nn.ConstantPad1d((1, 0), 0) if outputs == 1 else nn.Identity()
    assert found == pytest.approx(own_answer(module, planes(SQUARE[..., ::-1])), abs=1e-5)


def test_features_and_stages_can_be_named(tmp_path):
    bundle = export(Handwritten(), tmp_path / "out", features="early.3", stages=["early.0", "late"], **OPTIONS)
    drawn = Predictor(bundle.folder).sampler.draw(SQUARE, [], 1)
    assert (drawn.features.shape, drawn.statistics.shape) == ((8,), (2 * (8 + 12),))
    with pytest.raises(UsageError, match=r"no layer called head.*last"):
        export(Handwritten(), tmp_path / "out", features="head", **OPTIONS)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"classes": ["nv", "mel"]}, "2 classes are named"),
        ({"classes": "mel"}, "a list"),
        ({"std": (58,) * 3}, "by 255"),
    ],
)
def test_a_wrong_description_is_refused(changes, cause, tmp_path):
    with pytest.raises((UsageError, ExportError), match=cause):
        export(Handwritten(), tmp_path / "out", **OPTIONS | changes)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("clinic"), dict.fromkeys(CLASSES, 25), first_seed=5000)


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "hub", "onnx"])
def test_a_trained_model_comes_in_by_the_command_line(kind, run, predictor, clinic, cli, tmp_path):
    body, described = run.network().body, ["--classes", "bkl,mel,nv", "--size", 32]
    built = [*described, "--arch", "test_efficientnet", "--dropout", 0.2]
    if kind == "safetensors":
        safetensors.torch.save_file(body.state_dict(), source := tmp_path / "own.safetensors")
    elif kind == "pickle":
        torch.save({"epoch": 3, "state_dict": nn.DataParallel(body).state_dict()}, source := tmp_path / "own.pt")
    elif kind == "hub":
        body.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 1}
        config = {"label_names": ["bkl", "mel", "nv"]}
        timm.models._hub.save_for_hf(body, source := tmp_path / "own", config, safe_serialization=True)
        built = ["--dropout", 0.2]
    else:
        torch.onnx.export(body, (planes(SQUARE),), source := tmp_path / "own.onnx", verbose=False)
        built = [*described, *(f"--{n}={','.join(map(str, body.pretrained_cfg[n]))}" for n in ("mean", "std"))]
    finished = cli("export", source, *built, "--data", clinic, "--T", 4, "--out", tmp_path / "out")
    assert (finished.status, "guessing" in finished.err) == (0, False), finished.err
    own = Predictor(tmp_path / "out")
    result = own.predict(blob("mel", 1001))
    assert (result.label, result.calibration, result.method) == ("mel", "measured", "tta" if kind == "onnx" else "both")
    assert own.predict(blob("odd", 1)).ood
    inputs = planes(SQUARE, body.pretrained_cfg["mean"], body.pretrained_cfg["std"])
    assert np.log(probabilities(tmp_path / "out")) == pytest.approx(np.log(own_answer(body, inputs)), abs=1e-3)


def test_training_images_never_calibrate_and_classes_in_the_wrong_order_are_noticed(run, tmp_path, caplog):
    for part, first, count in (("train", 0, 10), ("val", 8, 12), ("test", 30, 5)):
        write_set(tmp_path / "data" / part, dict.fromkeys(CLASSES, count), first_seed=first)
    body = run.network().body
    options = {name: body.pretrained_cfg[name] for name in ("mean", "std")} | {"size": 32, "method": "single"}
    bundle = export(body, tmp_path / "out", classes=["mel", "nv", "bkl"], data=tmp_path / "data", **options)
    assert bundle.calibration("cpu")[0].class_counts == (10, 10, 10)
    assert "no better than guessing" in caplog.text


class Trap:
    def __reduce__(self):
        return print, ("the checkpoint ran code",)


def test_a_checkpoint_runs_no_code_and_must_fit(cli, tmp_path):
    torch.save({"model": Trap()}, tmp_path / "trap.pt")
    torch.save(torchvision.models.mobilenet_v3_small(num_classes=3).state_dict(), tmp_path / "own.pt")
    for name, options, status, cause in [
        ("trap.pt", ["--arch", "resnet18", "--classes", "nv,mel"], 1, "more than weights"),
        ("own.pt", ["--arch", "mobilenet_v3_small", "--classes", "nv,mel"], 1, "(3, 1024) in the file and (2, 1024)"),
        ("own.pt", ["--arch", "nonesuch", "--classes", "nv,mel"], 2, "neither timm nor torchvision"),
        ("own.pt", [], 2, "needs --arch and --classes"),
    ]:
        finished = cli("export", tmp_path / name, *options, "--out", tmp_path / "out")
        assert (finished.status, finished.out, cause in finished.err) == (status, "", True), finished.err
    options = ["--arch", "mobilenet_v3_small", "--classes", "nv,mel,bkl", "--size", 32, "--out", tmp_path / "out"]
    assert cli("export", tmp_path / "own.pt", *options).status == 0
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["networks"][0]["masks"][0]["rate"] == 0.2


def test_an_onnx_file_of_a_transformer_comes_in_and_cannot_serve_dropout(tmp_path):
    module = timm.create_model("test_vit", num_classes=3, img_size=32).eval()
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    example = (planes(SQUARE).repeat(2, 1, 1, 1),)
    torch.onnx.export(module, example, tmp_path / "own.onnx", dynamic_shapes=any_batch, verbose=False)
    bundle = export(tmp_path / "own.onnx", tmp_path / "out", classes=CLASSES, mean=MEAN, std=STD)
    assert probabilities(bundle.folder) == pytest.approx(own_answer(module, planes(SQUARE)), abs=1e-5)
    torch.onnx.export(module, example, tmp_path / "fixed.onnx", verbose=False)
    with pytest.raises(ExportError, match="batch size of 2 is built into"):
        export(tmp_path / "fixed.onnx", tmp_path / "out", classes=CLASSES)
    with pytest.raises(ExportError, match="lost its dropout"):
        export(tmp_path / "own.onnx", tmp_path / "out", classes=CLASSES, method="both")


def test_with_only_train_and_test_folders_nothing_calibrates(tmp_path):
    for part, first in (("Training", 0), ("test", 100)):
        write_set(tmp_path / "data" / part, dict.fromkeys(CLASSES, 10), first_seed=first)
    with pytest.raises(DataError, match=r"0 separate lesions.*30 under test/.*under val/"):
        export(Handwritten(), tmp_path / "out", data=tmp_path / "data", **OPTIONS)


@pytest.mark.parametrize("as_onnx", [False, True])
def test_an_oblong_squashed_input_reaches_every_graph(as_onnx, clinic, cli, tmp_path):
    module, frame = alive(Handwritten()), blob("nv", 1, 120)[:90]
    given = np.array(Image.fromarray(frame).resize((56, 24), Image.Resampling.BILINEAR))
    if as_onnx:
        torch.onnx.export(module, (planes(given),), tmp_path / "own.onnx", verbose=False)
    options = OPTIONS | {"size": (24, 56), "fit": "squash", "interpolation": "bilinear", "data": clinic, "T": 4}
    bundle = export(tmp_path / "own.onnx" if as_onnx else module, tmp_path / "out", **options)
    assert probabilities(bundle.folder, frame) == pytest.approx(own_answer(module, planes(given)), abs=1e-5)
    assert "24x56 px, squash, bilinear, rgb, mean 0.5 0.4 0.3" in cli("inspect", bundle.folder).out
    assert bundle.manifest.networks[0].provenance["stages"] != "the picture itself"
    one_file = open_session(write_standalone(bundle.folder, tmp_path / "one.onnx", T=4), CPU)
    expected = list(Predictor(bundle.folder).predict(frame, T=4).probabilities.values())
    assert one_file.run(["probabilities"], {"image": frame})[0] == pytest.approx(expected, abs=1e-4)


class Squeezes(Handwritten):
    def forward(self, images):
        features = functional.adaptive_avg_pool2d(self.late(self.early(images)), 1).squeeze()
        return self.last(functional.dropout(features, 0.2, self.training))


def test_a_module_that_squeezes_a_batch_of_one_gives_its_answers_through_its_own_transform(clinic, tmp_path, caplog):
    steps = [v2.Resize(37, v2.InterpolationMode.BICUBIC), v2.CenterCrop(32), v2.PILToTensor()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])
    module, options = alive(Squeezes()), {"classes": CLASSES, "transform": transform, "data": clinic, "T": 2}
    bundle = export(module, tmp_path / "out", **options, views=ViewRanges(scale=(0.5, 1)))
    # Large enough to be decoded at an eighth of its size, were that allowed.
    Image.fromarray(blob("mel", 1, 900)[:701]).save(path := tmp_path / "large.jpg")
    expected = module(transform(Image.open(path))[None]).softmax(0).detach().numpy()
    assert probabilities(bundle.folder, path) == pytest.approx(expected, abs=1e-4)
    assert "assumed" not in caplog.text
    with pytest.raises(UsageError, match="disagrees with the given size, mean"):
        export(module, tmp_path / "out", **options, size=64, mean=[0.5] * 3, std=STD)


def test_a_transform_that_departs_only_on_the_real_images_is_refused(clinic, tmp_path):
    def transform(picture):
        return v2.functional.pil_to_tensor((picture.rotate(90) if picture.width == 48 else picture).resize((32, 32)))

    with pytest.raises(ExportError, match=r"\.png: the transform and the bundle .* disagree"):
        export(Handwritten(), tmp_path / "out", classes=CLASSES, transform=transform, data=clinic)


def onnx_file(path, shape, ending="", **metadata):
    """Three logits, which are the means of the three channels in reverse order."""
    first = "Identity(x)" if "last" not in str(path) else "Transpose<perm=[0,3,1,2]>(x)"
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        own (float[{shape}] x) => (float[] y)
        <float[3,3,1,1] w = {{0,0,1,0,1,0,1,0,0}}, int64[1] three = {{3}}, int64[3] all = {{0,2,3}}> {{
            planes = {first}
            maps = Conv(planes, w)
            z = GlobalAveragePool(maps)
            {ending or "y = Flatten(z)"}
        }}""")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("name", "shape", "ending"),
    [
        ("open", "N,C,H,W", ""),
        ("open-last", "N,H,W,C", ""),
        ("half-open", "N,C,32,W", ""),
        ("squeezed", "N,3,H,W", "y = Squeeze(z)"),
        ("squeezed-by-axes", "1,3,32,32", "v = Squeeze(z, all) y = Softmax<axis=0>(v)"),
        ("reshaped", "1,3,32,32", "y = Reshape(z, three)"),
    ],
)
def test_onnx_inputs_may_be_open_and_outputs_may_lose_the_batch(name, shape, ending, tmp_path):
    bundle = export(onnx_file(tmp_path / f"{name}.onnx", shape, ending), tmp_path / "out", **OPTIONS, method="single")
    assert probabilities(bundle.folder) == pytest.approx(planes(SQUARE).mean((2, 3))[0].flip(0).softmax(0), abs=1e-5)


def test_an_onnx_files_own_class_names_are_used_and_what_is_assumed_is_printed(cli, tmp_path):
    own = onnx_file(tmp_path / "own.onnx", "N,3,32,32", names="{0: 'nv', 1: 'melanoma', 2: 'bkl'}")
    clash = cli("export", own, "--classes", "bkl,melanoma,nv", "--out", tmp_path / "out")
    assert (clash.status, "names its outputs nv, melanoma, bkl" in clash.err) == (2, True)
    finished = cli("export", own, "--rename", "melanoma=mel", "--std", 1, "--out", tmp_path / "out")
    assert "say: --fit crop --interpolation bilinear --crop 1 --mean 0.485,0.456,0.406 --channels rgb." in finished.err
    assert list(Predictor(tmp_path / "out").classes) == CLASSES


@pytest.mark.parametrize("name", ["train", "Training_Set", "train.csv", "train/labels.csv"])
def test_a_set_that_is_named_for_training_does_not_calibrate_a_network_whose_training_images_are_unknown(
    tmp_path, name
):
    data = tmp_path / name
    folder = write_set(data.parent if data.suffix else data, dict.fromkeys(CLASSES, 8))
    if data.suffix:
        rows = [f"{path.relative_to(folder).as_posix()},{path.parent.name}" for path in folder.glob("*/*")]
        data.write_text("\n".join(["image,label", *rows]))
    with pytest.raises(DataError, match="its name says that these are training images"):
        export(Handwritten(), tmp_path / "out", data=data, method="single", **OPTIONS)


def test_calibrate_refuses_such_a_set_too_until_the_training_images_are_known(tmp_path):
    named, real = (
        write_set(tmp_path / name, dict.fromkeys(CLASSES, 8), seed) for name, seed in (("train", 0), ("real", 100))
    )
    options = OPTIONS | {"method": "single"}
    with pytest.raises(DataError, match="its name says that these are training images"):
        calibrate(named, export(Handwritten(), tmp_path / "bare", **options).folder, tmp_path / "out")
    known = export(Handwritten(), tmp_path / "known", data=named, training_data=real, **options)
    for bundle in (known, calibrate(named, known.folder, tmp_path / "out")):
        assert bundle.calibration("cpu")[0].class_counts == (8, 8, 8)
