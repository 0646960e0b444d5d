"""Endings, precisions, stated preprocessing and awkward modules, as people bring them."""

import hashlib
import json
import threading

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from drawn import blob
from scipy.special import softmax
from torch import nn
from torch.nn.utils import parametrizations, prune

from edge_uq import Predictor, UsageError
from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.errors import ExportError
from edge_uq.export import export
from edge_uq.export.dropout.copying import copy_network
from edge_uq.export.graph.editing import OUTPUTS, as_model
from edge_uq.export.graph.parity import check_parity
from edge_uq.export.importers.checkpoints import from_checkpoint
from edge_uq.export.importers.description import ModelDescription
from edge_uq.export.importers.onnx_models import OnnxClassifier
from edge_uq.export.importers.stated_preprocessing import stated_by_first_operations, stated_preprocessing
from edge_uq.export.importers.torch_models import TorchClassifier, from_module

CLASSES = ["nv", "mel", "bkl"]
UNIT = {"mean": (0, 0, 0), "std": (1, 1, 1)}
SQUARE = blob("nv", 1, 32)
COLOUR = SQUARE.mean((0, 1)) / 255
WEIGHTS, BIAS = np.array([[2, 0, -1], [0, 1, 0], [-1, 0, 3]]), np.array([0.5, 0, -0.5])
LOGITS = COLOUR @ WEIGHTS + BIAS


def onnx_file(folder, ending="y = Identity(z)", opening="a = Identity(x)", kind="float", gain=1, **metadata):
    """Its logits `z` are a linear function of the mean colour of `a`."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        own ({kind}[N,3,32,32] x) => ({kind}[] y) <int64[1] last = {{1}}, int64[2] two = {{0, 1}}> {{
            {opening}
            pooled = GlobalAveragePool(a)
            features = Flatten(pooled)
            z = Gemm(features, weights, bias)
            {ending}
        }}""")
    constants = {"weights": gain * WEIGHTS, "bias": gain * BIAS, "merge": [[1, 0], [0, 1], [1, 0]]}
    constants |= {"one": 1, "half": 0.5, "tiny": 1e-7, "hundred": 100, "white": 255, "spread": 0.25}
    dtype = {"float": np.float32, "float16": np.float16, "double": np.float64}[kind]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v, dtype), n) for n, v in constants.items())
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, folder / "own.onnx")
    return folder / "own.onnx"


def imported_logits(path, classes):
    network = OnnxClassifier(path).network(ModelDescription(classes=CLASSES[:classes], size=32, **UNIT))
    session = open_session(as_model(network.graph).SerializeToString(), CPU)
    return session.run([OUTPUTS[0]], {"views": SQUARE[None].astype(np.float32)})[0][0]


def answer(source, folder, **options):
    bundle = export(source, folder / "out", **{"classes": CLASSES, "size": 32, "method": "single", "T": 1} | options)
    return list(Predictor(bundle.folder).predict(SQUARE, method="single").probabilities.values())


SOFTMAXES = {
    "behind other nodes": "p = Softmax(z) h = Cast<to=10>(p) f = Cast<to=1>(h) y = Identity(f)",
    "by hand": "e = Exp(z) s = ReduceSum(e, last) y = Div(e, s)",
    "less the largest": "m = ReduceMax(z, last) d = Sub(z, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)",
    "from its logarithm": "l = LogSoftmax(z) y = Exp(l)",
    "under a logarithm": "p = Softmax(z) y = Log(p)",
    "in percent": "p = Softmax(z) y = Mul(p, hundred)",
    "clamped": "p = Softmax(z) y = Clip(p, tiny, one)",
}
SECOND = "c = Gather<axis=1>(z, last) "
SIGMOIDS = {
    "plain": "y = Sigmoid(c)",
    "by hand": "n = Neg(c) e = Exp(n) s = Add(e, one) y = Reciprocal(s)",
    "from tanh": "h = Mul(c, half) t = Tanh(h) u = Add(t, one) y = Mul(u, half)",
    "under a logarithm": "n = Neg(c) s = Softplus(n) y = Neg(s)",
    "beside its complement": "p = Sigmoid(c) q = Sub(one, p) y = Concat<axis=1>(q, p)",
    "left out": "y = Identity(c)",
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_softmax_is_known_however_it_is_written_and_its_logits_are_kept(name, tmp_path):
    logits = imported_logits(onnx_file(tmp_path, SOFTMAXES[name], gain=30), 3)
    assert logits - logits[0] == pytest.approx(30 * (LOGITS - LOGITS[0]), abs=1e-3)


@pytest.mark.parametrize("name", SIGMOIDS)
def test_one_sigmoid_is_known_however_it_is_written_and_its_logit_is_kept(name, tmp_path):
    logits = imported_logits(onnx_file(tmp_path, SECOND + SIGMOIDS[name], gain=50), 2)
    assert logits == pytest.approx([0, 50 * LOGITS[1]], abs=1e-3)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("h = Mul(z, half) p = Softmax(z) q = Softmax(h) y = Mean(p, q)", (softmax(LOGITS) + softmax(LOGITS / 2)) / 2),
        ("p = Softmax(z) y = MatMul(p, merge)", [1 - softmax(LOGITS)[1], softmax(LOGITS)[1]]),
        ("p = Softmax(z) y = Gather<axis=1>(p, last)", [1 - softmax(LOGITS)[1], softmax(LOGITS)[1]]),
        ("y = Relu(z)", softmax(LOGITS.clip(min=0))),
        ("y = Div(z, hundred)", softmax(LOGITS / 100)),
        ("s = Sigmoid(z) y = MatMul(s, weights)", softmax(1 / (1 + np.exp(-LOGITS)) @ WEIGHTS)),
    ],
    ids=["ensemble", "merged classes", "one class", "relu", "temperature", "hidden sigmoid"],
)
def test_other_endings_give_the_files_own_probabilities(ending, expected, tmp_path):
    found = answer(onnx_file(tmp_path, ending), tmp_path, classes=CLASSES[: len(expected)], **UNIT)
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_logit_that_happens_to_stay_between_0_and_1_is_no_probability(tmp_path):
    path = onnx_file(tmp_path, SECOND + "y = Identity(c)", "a = Sigmoid(x)")
    assert imported_logits(path, 2) == pytest.approx([0, (1 / (1 + np.exp(SQUARE[..., 1] / -255.0))).mean()], abs=1e-5)


@pytest.mark.parametrize(
    ("ending", "classes", "cause"),
    [
        ("y = Sigmoid(z)", 3, "sigmoid for each class"),
        ("y = HardSigmoid(z)", 3, "sigmoid for each class"),
        ("p = Sigmoid(z) y = Mul(p, hundred)", 3, "sigmoid for each class"),
        ("n = Neg(z) s = Softplus(n) y = Neg(s)", 3, "sigmoid for each class"),
        ("p = Softmax(z) y = Gather<axis=1>(p, two)", 2, "part of a softmax"),
        (SECOND + "y = Relu(c)", 2, "neither a logit nor a probability"),
    ],
)
def test_scores_that_are_no_distribution_are_refused_however_hesitant(ending, classes, cause, tmp_path):
    with pytest.raises(ExportError, match=cause):
        imported_logits(onnx_file(tmp_path, ending, gain=1e-3), classes)


@pytest.mark.parametrize("kind", ["float16", "double"])
def test_other_floats_are_converted(kind, tmp_path):
    found = answer(onnx_file(tmp_path, "y = Softmax(z)", kind=kind), tmp_path, **UNIT)
    assert found == pytest.approx(softmax(LOGITS), abs=1e-5)


def test_what_is_quantised_is_refused_as_that(tmp_path):
    rounded = onnx_file(tmp_path, opening="q = QuantizeLinear(x, spread) a = DequantizeLinear(q, spread)")
    with pytest.raises(ExportError, match=r"own\.onnx: is quantised already.*--precision int8"):
        answer(rounded, tmp_path, **UNIT)
    weights = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save(weights | {"fc.weight": (100 * weights["fc.weight"]).to(torch.int8)}, tmp_path / "own.pt")
    with pytest.raises(ExportError, match=r"quantised already \(fc.weight is torch.int8"):
        from_checkpoint(tmp_path / "own.pt", ModelDescription(arch="test_resnet", classes=CLASSES))


HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}
PROCESSOR = {"image_processor_type": "any", "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"author": "Ultralytics", "imgsz": "[64, 96]"}, UNIT | {"size": (64, 96), "fit": "crop"}),
        ({"Mean": "0.5 0.5 0.5", "STD": "0.5, 0.5, 0.5"}, HALVES),
        ({"norm_mean": 0.5, "norm_std": [0.5]}, HALVES),
        ({"cfg": {"data_preprocessor": {"mean": [127.5] * 3, "std": [127.5] * 3}}}, HALVES),
        ({"pretrained_cfg": json.dumps(HALVES | {"crop_mode": "squash", "url": None})}, HALVES | {"fit": "squash"}),
        (
            {"Image.NominalPixelRange": "NominalRange_0_255", "Image.BitmapPixelFormat": "Bgr8"},
            {"mean": [0] * 3, "std": [1 / 255] * 3, "channels": "bgr"},
        ),
        (
            PROCESSOR | {"size": {"height": 64, "width": 64}, "resample": 3},
            {"fit": "squash", "interpolation": "bicubic"},
        ),
        (PROCESSOR | {"size": {"shortest_edge": 80}, "crop_size": 64}, HALVES | {"size": (64, 64), "crop": 0.8}),
        (PROCESSOR | {"do_normalize": False}, UNIT),
        (PROCESSOR | {"do_rescale": False}, {"mean": [0.5 / 255] * 3, "std": [0.5 / 255] * 3}),
        ({"init_cfg": {"std": 0.01}, "normalization": "batch"}, {"mean": None, "std": None, "doubt": None}),
    ],
)
def test_preprocessing_is_read_as_libraries_write_it(record, expected):
    stated = stated_preprocessing(record)
    assert {name: getattr(stated, name) for name in expected} == {
        name: pytest.approx(value) for name, value in expected.items()
    }


@pytest.mark.parametrize(
    ("opening", "metadata", "given"),
    [
        ("a = Identity(x)", {"author": "Ultralytics"}, COLOUR),
        ("a = Div(x, white)", {}, COLOUR),
        ("c = Sub(x, half) a = Div(c, spread)", {}, (COLOUR - 0.5) / 0.25),
    ],
)
def test_stated_preprocessing_reaches_the_network(opening, metadata, given, tmp_path):
    found = answer(onnx_file(tmp_path, opening=opening, **metadata), tmp_path)
    assert found == pytest.approx(softmax(given @ WEIGHTS + BIAS), abs=1e-5)


def test_the_configs_beside_an_onnx_file_are_read(tmp_path):
    (tmp_path / "onnx").mkdir()
    path = onnx_file(tmp_path / "onnx")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", "id2label": dict(enumerate(CLASSES))}))
    with pytest.raises(UsageError, match=r"preprocessor_config\.json beside it"):
        answer(path, tmp_path, classes=None)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    assert answer(path, tmp_path, classes=None) == pytest.approx(softmax((2 * COLOUR - 1) @ WEIGHTS + BIAS), abs=1e-5)


@pytest.mark.parametrize(
    ("opening", "metadata", "options", "cause"),
    [
        ("a = Identity(x)", {"mean": "103.9,116.8,123.7"}, {}, "files say mean"),
        ("a = Identity(x)", {"preprocessing": "x / 127.5 - 1"}, {}, "files say preprocessing"),
        ("a = Identity(x)", {"normalize": "false"}, {}, "files say normalize"),
        ("a = Sub(x, half)", {}, {}, "itself subtracts about 0.5"),
        ("c = Sub(x, half) a = Div(c, spread)", {"mean": "0.5", "std": "0.25"}, {}, "also normalises"),
        ("a = Identity(x)", {}, {"mean": (123.7, 116.3, 103.5)}, "cannot be meant"),
        ("a = Identity(x)", {}, {"mean": (123.7, 116.3, 103.5), "std": (1, 1, 1)}, "cannot be meant"),
    ],
)
def test_imagenets_statistics_never_fill_in_for_what_is_unclear(opening, metadata, options, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        answer(onnx_file(tmp_path, opening=opening, **metadata), tmp_path, **options)


def test_a_checkpoints_stored_transform_or_the_config_beside_it_is_read(tmp_path):
    weights = timm.create_model("test_resnet", num_classes=3).state_dict()
    steps = [torchvision.transforms.ToTensor(), torchvision.transforms.Normalize([0.7] * 3, [0.1] * 3)]
    torch.save({"model": weights, "transform": torchvision.transforms.Compose(steps)}, tmp_path / "whole.pt")
    torch.save(weights, tmp_path / "bare.pt")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": HALVES}))
    asked = ModelDescription(arch="test_resnet", classes=CLASSES)
    means = [from_checkpoint(tmp_path / name, asked).published.mean for name in ("whole.pt", "bare.pt")]
    assert means == [[0.7] * 3, [0.5] * 3]


def small(*ending, outputs=3):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(8, outputs), *ending)


def own_output(module):
    with torch.no_grad():
        return module.eval()(torch.tensor(SQUARE / 255, dtype=torch.float32).permute(2, 0, 1)[None])[0]


def test_a_module_says_what_it_takes():
    def by_network(module):
        spec = ModelDescription(size=32).input_spec()
        return stated_by_first_operations(lambda level: TorchClassifier(module).first_layer_input(spec, level))

    normalising = nn.Sequential(torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), small())
    assert by_network(normalising) == ModelDescription(**UNIT)
    rescaling = torchvision.models.googlenet(transform_input=True, aux_logits=False, init_weights=False)
    assert by_network(rescaling) == by_network(small()) == ModelDescription()
    assert from_module(nn.Sequential(timm.create_model("test_vit"))).usual.std == (0.5, 0.5, 0.5)
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(hidden_sizes=[8], depths=[1]))
    assert "image processor" in from_module(resnet).published.doubt


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_module_that_cannot_be_deep_copied_exports_and_is_left_alone(tmp_path):
    module = small()
    nn.utils.weight_norm(module[0])
    parametrizations.weight_norm(module[2])
    prune.l1_unstructured(module[6], "weight", 0.5)
    module.guards, module.kept = {"lock": threading.Lock(), "ready": threading.Event()}, [2 * module[0].bias]
    module.batches = (number for number in range(3))
    before, pruned = {name: tensor.clone() for name, tensor in module.state_dict().items()}, module[6].weight
    found = answer(module, tmp_path, method="both", **UNIT)
    assert (module.training, module[6].weight is pruned, prune.is_pruned(module)) == (True, True, True)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert found == pytest.approx(own_output(module).softmax(0), abs=1e-5)


def test_a_copy_shares_no_weights_even_through_a_compiled_layer():
    module = nn.Sequential(torch.compile(small()))
    copied = copy_network(module)
    with torch.no_grad():
        copied[0][6].bias += 1
    assert own_output(copied) == pytest.approx(own_output(module[0]._orig_mod) + 1, abs=1e-5)


def test_a_copys_hooks_write_to_the_copy():
    module = small()
    module.kept = []
    module[2].register_forward_hook(lambda _layer, _inputs, maps: module.kept.append(maps))
    own_output(copied := copy_network(module))
    assert (len(copied.kept), len(module.kept)) == (1, 0)


def test_a_module_whose_sigmoid_is_1_exports_and_parity_still_tells_a_difference(tmp_path):
    module = small(nn.Sigmoid(), outputs=1)
    module[6].bias.data += 25
    first, second = answer(module, tmp_path, classes=CLASSES[:2], method="both", **UNIT)
    assert np.log(second / first) == pytest.approx(own_output(module[:-1]).item(), abs=1e-3)
    manifest = Predictor(tmp_path / "out").bundle.manifest

    def less_sure(views, _):
        return np.tile([1e-4, 1 - 1e-4], (len(views), 1))

    with pytest.raises(ExportError, match="differs from the original"):
        check_parity(less_sure, manifest.networks[0], manifest.input, manifest.views, tmp_path / "out", True)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
def test_dropout_that_cannot_move_the_answer_is_refused(ending, tmp_path):
    module = small(ending)
    nn.init.zeros_(module[6].weight)
    with pytest.raises(ExportError, match="dropout has no effect"):
        answer(module, tmp_path, method="both", **UNIT)


def test_provenance_names_the_architecture_and_the_files_hash(cli, tmp_path):
    weights = timm.create_model("test_resnet", num_classes=3).half().state_dict()
    safetensors.torch.save_file(weights, checkpoint := tmp_path / "own.safetensors", {"mean": "0.25", "std": "0.5"})
    for source, arch, options in [
        (checkpoint, "test_resnet", ["--arch", "test_resnet"]),
        (onnx_file(tmp_path), "own.onnx", []),
    ]:
        out = tmp_path / f"from-{arch}"
        finished = cli(
            "export", source, *options, "--classes", "nv,mel,bkl", "--size", 32, "--method", "single", "--out", out
        )
        assert finished.status == 0, finished.err
        provenance = json.loads((out / "manifest.json").read_text())["networks"][0]["provenance"]
        assert (provenance["arch"], provenance["weights_sha256"]) == (
            arch,
            hashlib.sha256(source.read_bytes()).hexdigest(),
        )
    assert "mean 0.25 0.25 0.25, std 0.5 0.5 0.5" in cli("inspect", tmp_path / "from-test_resnet").out
