import numpy as np
import onnx
import pytest
import torch
from drawn import input_spec
from torch import nn
from torch.nn import functional
from torch_backend import branches_at_first_mask

from edge_uq.backends.onnx_runtime import CPU, open_session, runtime
from edge_uq.backends.tensorrt.builder import graph_to_build
from edge_uq.bundle.manifest import Network
from edge_uq.errors import ExportError
from edge_uq.export.dropout.masked_network import MaskedNetwork
from edge_uq.export.graph.from_torch import to_onnx
from edge_uq.export.graph.parity import check_parity
from edge_uq.export.graph.partition import write_graphs
from edge_uq.sampling.masks import draw_masks
from edge_uq.training.networks import build
from edge_uq.training.recipes import FINETUNE


class DropoutInTheMiddle(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 6, 3, 2), nn.Conv2d(6, 6, 3, padding=1)
        self.norm, self.drop, self.last = nn.BatchNorm2d(6), nn.Dropout2d(0.3), nn.Linear(6, 4)

    def forward(self, views):
        early = self.norm(self.first(views.permute(0, 3, 1, 2) / 255)).relu()
        late = early + self.second(self.drop(early))
        pooled = late.view(views.shape[0], 6, -1).mean(2)
        return self.last(functional.dropout(pooled, 0.5, self.training))


def exported(masked, folder, graph=None, **more_files):
    files = {name: f"{name}.onnx" for name in ("backbone", "head", "sampler")}
    network = Network(**files, **more_files, weights="weights.bin", masks=masked.masks, provenance={})
    return write_graphs(graph or to_onnx(masked), network, folder, masked.input_spec.shape[:2])


def test_the_graphs_are_plain_valid_onnx_without_randomness_or_paths(bundle):
    graphs = sorted(bundle.folder.glob("*.onnx"))
    assert len(graphs) == 3
    for path in graphs:
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path)
        assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
        assert not [node for node in model.graph.node if node.op_type.startswith(("Random", "Dropout", "Bernoulli"))]
        assert b".py" not in path.read_bytes()


def test_the_same_masks_give_timms_own_logits(run, bundle):
    """Functional dropout is found, and BatchNorm stays in evaluation mode."""
    network, (exported_network,) = run.network(), bundle.manifest.networks
    (spec,) = exported_network.masks
    views = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3)).astype(np.float32)
    masks = draw_masks(spec, 0, np.arange(6), 0)
    with torch.no_grad():
        maps = network.body.forward_features(
            ((torch.from_numpy(views) - network.mean) / network.std).permute(0, 3, 1, 2)
        )
        expected = network.body.classifier(maps.mean((2, 3)) * torch.from_numpy(masks)).numpy()
    backbone, head = (
        open_session(bundle.folder / name, CPU) for name in (exported_network.backbone, exported_network.head)
    )
    feed = dict(
        zip([output.name for output in backbone.get_outputs()], backbone.run(None, {"views": views}), strict=True)
    )
    (logits,) = head.run(["logits"], feed | {"view_of": np.zeros(6, np.int64), spec.name: masks})
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert (spec.rate, logits.var(axis=0).min() > 0) == (0.2, True)
    assert "Conv" not in {node.op_type for node in onnx.load(bundle.folder / exported_network.head).graph.node}


def test_dropout_in_the_middle_is_kept_and_parity_can_fail(tmp_path):
    torch.manual_seed(0)
    masked = MaskedNetwork(DropoutInTheMiddle(), [], input_spec(16))
    assert [(spec.shape, spec.rate) for spec in masked.masks] == [((6, 1, 1), 0.3), ((6,), 0.5)]
    network = exported(masked, tmp_path)
    assert check_parity(masked.logits, network, input_spec(16), FINETUNE.views, tmp_path) < 1e-5
    assert (network.head_size, branches_at_first_mask(masked)) == (6 * 7 * 7, False)
    with torch.no_grad():
        masked.network.last.bias += 1e-3
    with pytest.raises(ExportError, match="differs from the original"):
        check_parity(masked.logits, network, input_spec(16), FINETUNE.views, tmp_path)


def test_an_imported_graphs_own_casts_of_weights_are_folded(tmp_path):
    masked = MaskedNetwork(DropoutInTheMiddle().half().float(), [], input_spec(16))
    graph = to_onnx(masked)
    kernel = next(tensor for tensor in graph.initializer if len(tensor.dims) == 4)
    graph.node.insert(0, onnx.helper.make_node("Identity", ["cast"], [kernel.name]))
    graph.node.insert(0, onnx.helper.make_node("Cast", ["stored"], ["cast"], to=onnx.TensorProto.FLOAT))
    kernel.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(kernel).astype(np.float16), "stored"))
    network = exported(masked, tmp_path, graph)
    assert check_parity(masked.logits, network, input_spec(16), FINETUNE.views, tmp_path) < 1e-5
    written = onnx.load(tmp_path / network.sampler).graph
    kernels = {node.input[1] for node in written.node if node.op_type == "Conv"}
    assert len(kernels & {tensor.name for tensor in written.initializer}) == 2


def test_weights_stored_as_float16_reach_each_engine_as_the_same_float32_constants(tmp_path):
    torch.manual_seed(0)
    layers = DropoutInTheMiddle()
    layers.first, layers.last = nn.Conv2d(3, 6, 5, 2).half().float(), nn.Linear(6, 100).half().float()
    masked = MaskedNetwork(layers, [], input_spec(16))
    graph, plain, small = to_onnx(masked), tmp_path / "plain", tmp_path / "small"
    plain.mkdir(), small.mkdir()
    exported(masked, plain, graph)
    network = exported(masked, small, graph, widened_sampler="widened.pb")

    # Two layers' weights are halved. The second convolution's are not exact in float16, and stay.
    saved = (plain / "weights.bin").stat().st_size - (small / "weights.bin").stat().st_size
    assert saved == pytest.approx(2 * (6 * 3 * 5 * 5 + 6 * 100), abs=128)

    def contents(path):
        graph = onnx.load(path).graph
        return [node.op_type for node in graph.node], sorted(tensor.raw_data for tensor in graph.initializer)

    def as_onnx_runtime_runs(path):
        options = runtime().SessionOptions()
        options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
        runtime().InferenceSession(onnx.load(path).SerializeToString(), options, [CPU])
        graph = onnx.load(path.with_name("optimised.onnx")).graph
        # Which of its equal small constants it merges varies with the nodes' order, so only the layers' are compared.
        stored = {tensor.name: tensor.raw_data for tensor in graph.initializer}
        weights = [stored[name] for node in graph.node if node.op_type in ("Conv", "Gemm") for name in node.input[1:]]
        return sorted(node.op_type for node in graph.node), sorted(weights)

    with graph_to_build(small, network) as for_tensorrt:
        assert contents(for_tensorrt) == contents(plain / "sampler.onnx")
    for name in ("backbone.onnx", "head.onnx", "sampler.onnx"):
        assert as_onnx_runtime_runs(small / name) == as_onnx_runtime_runs(plain / name)


@pytest.mark.parametrize(("arch", "dropout"), [("test_resnet", 0), ("test_vit", 0.2), ("test_convnext", 0.2)])
def test_other_timm_families_export(tmp_path, arch, dropout):
    network = build(FINETUNE.changed(arch=arch, size=32, dropout=dropout), 3, pretrained=False)
    masked = MaskedNetwork(network, [(stage.end, stage.channels) for stage in network.stages()[:3]], input_spec(32))
    assert len(masked.masks) == (dropout > 0)
    assert check_parity(masked.logits, exported(masked, tmp_path), input_spec(32), FINETUNE.views, tmp_path) < 1e-4


def test_statistics_are_channel_means_and_log_deviations():
    network = DropoutInTheMiddle()
    views = 255 * torch.rand(2, 16, 16, 3)
    _, _, statistics = MaskedNetwork(network, [(network.first, 6)], input_spec(16))(views)
    maps = network.first(views.permute(0, 3, 1, 2) / 255)
    expected = torch.cat([maps.mean((2, 3)), (maps.var((2, 3), correction=0) + 1e-3).sqrt().log()], dim=1)
    torch.testing.assert_close(statistics, expected, atol=1e-4, rtol=0)
