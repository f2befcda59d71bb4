"""Contract tests for every extractor, and comparisons of each network with a reference implementation."""

import json
import os
import shutil
import subprocess
import sys
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.seeded_weights import convert_to_mmaction
from benchmarks.synthetic_clips import create_clip
from memorability_core.errors import MemorabilityError
from memorability_core.features import MAIN_PART
from memorability_core.settings import Settings
from memorability_worker.extractors import BUILT_IN_EXTRACTORS, list_extractor_names, load_extractor_class
from memorability_worker.extractors.base import deduplicate_consecutive_items
from memorability_worker.media.processes.pool import DecoderPool
from memorability_worker.networks.checkpoints import load_validated_state_dict, read_state_dict
from memorability_worker.networks.inception3d import Inception3d
from memorability_worker.pipeline import ExtractionPipeline
from memorability_worker.runtimes.precision import compute_min_cosine_similarity
from memorability_worker.runtimes.torch_runner import TorchRunner
from tests.conftest import TIMEOUT_SECONDS
from tests.support.media import create_random_texture, decode_all_frames, extract_whole_video, write_video

FEATURE_WIDTHS = {
    "siglip": 768,
    "siglip_fast": 768,
    "siglip_text": 768,
    "xclip": 512,
    "xclip_text": 512,
    "i3d": 1024,
}
FEATURE_WIDTHS |= {"siglip2": 768, "siglip2_fast": 768, "siglip2_text": 768}
FEATURE_WIDTHS |= {"i3d_r50": 2048, "tsn": 2048, "c3d": 101, "resnet101": 2048, "aesthetic": 109}
VIDEO_EXTRACTOR_NAMES = sorted(
    {
        name
        for name, revision in BUILT_IN_EXTRACTORS
        if load_extractor_class(name, revision).modality == "video"
    }
)


@pytest.fixture(scope="module")
def pipeline(checkpoints):
    """Yield an fp32 pipeline, so that reference tolerances can be tight. test_precision.py covers lower
    precisions.
    """
    yield (pipeline := ExtractionPipeline(Settings(checkpoint=checkpoints, precision="fp32", device="cpu")))
    pipeline.close()


@pytest.fixture(scope="module")
def photo_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photo")
    Image.fromarray(decode_all_frames(create_clip(directory, "h264", 1, 0.1, (400, 300)))[0][0]).save(
        directory / "photo.png"
    )
    return directory / "photo.png"


def extract_main_features(pipeline, name, path):
    """Return the `MAIN_PART` feature rows that the extractor `name` computes for the file at `path`."""
    return extract_whole_video(pipeline, path, [pipeline.extractors.get_by_name(name)])[name].parts[MAIN_PART]


@pytest.mark.parametrize("name", VIDEO_EXTRACTOR_NAMES)
def test_video_extractor_returns_finite_deterministic_rows_for_single_frame(
    pipeline, name, photo_path, tmp_path
):
    extractor = pipeline.extractors.get_by_name(name)
    black_video_path = write_video(tmp_path / "a.mp4", [np.zeros((48, 64, 3), np.uint8)])
    photo_parts, repeated_parts, black_parts = (
        extract_whole_video(pipeline, path, [extractor])[name].parts
        for path in (photo_path, photo_path, black_video_path)
    )
    for part, values in photo_parts.items():
        assert (
            values.shape[1:]
            == ((FEATURE_WIDTHS[name],) if name in FEATURE_WIDTHS else (224, 224, 3))
            == black_parts[part].shape[1:]
        )
        assert (
            len(values)
            and len(black_parts[part])
            and np.isfinite(values).all()
            and np.isfinite(black_parts[part]).all()
        )
        assert np.allclose(values, repeated_parts[part], atol=1e-5) and not np.allclose(
            values[0], black_parts[part][0]
        )


@pytest.mark.parametrize("name", sorted({*list_extractor_names()} - {*VIDEO_EXTRACTOR_NAMES}))
def test_caption_extractor_returns_one_row_per_caption_of_any_length(pipeline, name):
    values = pipeline.extractors.get_by_name(name)(
        ["a dog runs", "a puppy is running", "tax forms", "word " * 400]
    )[MAIN_PART]
    assert values.shape == (4, FEATURE_WIDTHS[name])
    assert compute_min_cosine_similarity([values[:1]], [values[1:2]]) > compute_min_cosine_similarity(
        [values[:1]], [values[2:3]]
    )


def test_shared_network_is_loaded_once(pipeline):
    networks = [
        pipeline.extractors.get_by_name(name).load_network()
        for name in ("siglip", "siglip_fast", "siglip_text")
    ]
    assert networks[0] is networks[1] and networks[0] is not networks[2]


def test_old_revision_stays_available_by_spec_after_new_one_is_registered(monkeypatch):
    pipeline = ExtractionPipeline(Settings())
    old_spec = pipeline.extractors.get_by_name("frames_second4").spec
    monkeypatch.setitem(BUILT_IN_EXTRACTORS, ("frames_second4", 2), "key_frames:Second6KeyFrameExtractor")
    new_spec = pipeline.extractors.get_by_name("frames_second4").spec
    assert (old_spec.version, new_spec.version) == ("1", "2")
    assert [pipeline.extractors.get_by_spec(spec).sampling.times(9) for spec in (old_spec, new_spec)] == [
        [4],
        [6],
    ]
    with pytest.raises(MemorabilityError, match="revision 3 of frames_second4"):
        pipeline.extractors.get_by_spec(old_spec.model_copy(update={"version": "3"}))


def test_shared_decode_matches_separate_decodes_for_every_extractor(pipeline, tmp_path, monkeypatch):
    clip_path = write_video(tmp_path / "a.mp4", [create_random_texture(index // 10) for index in range(20)])
    names = ["i3d", "resnet101", "siglip_fast"]
    separate_features = {name: extract_main_features(pipeline, name, clip_path) for name in names}
    calls, original_run = [], DecoderPool.call_function
    monkeypatch.setattr(
        DecoderPool, "call_function", lambda *arguments: calls.append(1) or original_run(*arguments)
    )
    shared_features = extract_whole_video(
        pipeline, clip_path, [pipeline.extractors.get_by_name(name) for name in names]
    )
    assert len(calls) == 1
    assert all(
        np.allclose(shared_features[name].parts[MAIN_PART], separate_features[name], atol=1e-4)
        for name in names
    )


@pytest.mark.parametrize("name", ["siglip", "siglip2", "i3d", "i3d_r50", "tsn", "c3d", "resnet101", "xclip"])
def test_optimized_runtime_matches_eager_torch(pipeline, name):
    extractor = pipeline.extractors.get_by_name(name)
    frames = np.stack(
        [
            create_random_texture(seed, extractor.sampling.view.crop_side or 224)
            for seed in range(extractor.frames_per_stack or 2)
        ]
    )
    with torch.inference_mode():
        expected = extractor.load_module()(torch.from_numpy(extractor.prepare_inputs(frames)))
    assert (
        compute_min_cosine_similarity(
            list(extractor(frames).values()), [output.numpy() for output in expected]
        )
        >= 0.9999
    )


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("name", ["siglip_text", "xclip_text"])
def test_text_tower_and_tokenizer_match_transformers(pipeline, name):
    from transformers import AutoTokenizer

    extractor = pipeline.extractors.get_by_name(name)
    tokenizer = AutoTokenizer.from_pretrained(extractor.weights.fetch_files())

    def tokenize_with_transformers(captions):
        return tokenizer(
            captions, padding="max_length", max_length=extractor.token_count, truncation=True
        ).input_ids

    captions = ["A dog runs.", "word " * 400, "Été à Zürich: 3½ ☃ 猫!", "it's a <unk> on the man's head"]
    with torch.inference_mode():
        (expected,) = extractor.load_module()(torch.tensor(tokenize_with_transformers(captions)))
    assert np.abs(extractor(captions)[MAIN_PART] - expected.numpy()).max() < 1e-3

    word_strategy = (
        st.sampled_from(["</s>", "<unk>", "<|endoftext|>", "▁", " ", "Dog", "...", "don't", "ΟΣ"]) | st.text()
    )

    @given(st.lists(word_strategy, min_size=1).map("".join))
    @settings(max_examples=300)
    def assert_tokens_match(caption):
        assert extractor.prepare_inputs([caption]).tolist() == tokenize_with_transformers([caption])

    assert_tokens_match()


def test_siglip2_text_tower_and_tokenizer_match_transformers(pipeline):
    from transformers import Siglip2Tokenizer

    extractor = pipeline.extractors.get_by_name("siglip2_text")
    tokenizer = Siglip2Tokenizer.from_pretrained(extractor.weights.fetch_files())
    captions = ["A Dog runs, fast!", "word " * 400, "Été à Zürich: 3½ ☃ 猫!", "Тонкие свечи горят"]
    tokens = tokenizer(captions, padding="max_length", max_length=64, truncation=True).input_ids
    assert extractor.prepare_inputs(captions).tolist() == tokens
    with torch.inference_mode():
        expected = extractor.load_module()(torch.tensor(tokens))
    assert (
        compute_min_cosine_similarity(
            [*extractor(captions).values()], [output.numpy() for output in expected]
        )
        >= 0.9999
    )


def test_cached_converted_network_runs_without_torch(pipeline, checkpoints, photo_path, tmp_path):
    expected = extract_main_features(pipeline, "tsn", photo_path)
    script = "import sys; sys.modules['torch'] = None; from memorability.__main__ import main; main()"
    options = ["--checkpoint", ",".join(checkpoints), "--device", "cpu", "--precision", "fp32"]
    command = ["extract", photo_path, "--features", "tsn", "--out", tmp_path / "a.npz", *options]
    subprocess.run([sys.executable, "-c", script, *command], check=True, timeout=TIMEOUT_SECONDS)
    assert compute_min_cosine_similarity([np.load(tmp_path / "a.npz")["tsn"]], [expected[:1]]) >= 0.9999


def test_corrupt_converted_network_is_reconverted(pipeline, checkpoints, photo_path, tmp_path):
    expected = extract_main_features(pipeline, "tsn", photo_path)
    (directory,) = (pipeline.settings.cache_dir / "compiled").glob(
        f"{pipeline.extractors.get_by_name('tsn').network_name}@*"
    )
    copied_directory = shutil.copytree(directory, tmp_path / "compiled" / directory.name)
    with (copied_directory / "network.bin").open("r+b") as file:
        file.seek(-(10**7), os.SEEK_END)
        file.write(bytes(10**7))
    new_pipeline = ExtractionPipeline(pipeline.settings.model_copy(update={"cache_dir": tmp_path}))
    assert np.allclose(extract_main_features(new_pipeline, "tsn", photo_path), expected, atol=1e-4)
    new_pipeline.close()


def test_pretrained_siglip2_in_half_precision_matches_fp32(pipeline, photo_path):
    batch = np.array(Image.open(photo_path).resize((224, 224)))[None]
    network = pipeline.extractors.get_by_name("siglip2").load_module()
    fp32_outputs = TorchRunner(network, "cpu", allow_reduced_precision=False)(batch)
    with torch.inference_mode():
        fp16_outputs = [output.float().numpy() for output in network.half()(torch.from_numpy(batch))]
    assert compute_min_cosine_similarity(fp16_outputs, fp32_outputs) >= 0.999


def test_siglip_matches_transformers_processor_and_model(pipeline, photo_path):
    from transformers import AutoModel, AutoProcessor

    weights_directory = pipeline.extractors.get_by_name("siglip").weights.fetch_files()
    inputs = AutoProcessor.from_pretrained(weights_directory)(
        text=["A dog runs."],
        images=Image.open(photo_path),
        padding="max_length",
        max_length=64,
        return_tensors="pt",
    )
    with torch.inference_mode():
        expected = AutoModel.from_pretrained(weights_directory)(
            input_ids=inputs.input_ids, pixel_values=inputs.pixel_values
        )
    actual = [
        extract_main_features(pipeline, "siglip", photo_path)[:1],
        pipeline.extractors.get_by_name("siglip_text")(["A dog runs."])[MAIN_PART],
    ]
    assert (
        compute_min_cosine_similarity(actual, [expected.image_embeds.numpy(), expected.text_embeds.numpy()])
        >= 0.9995
    )


def test_i3d_r50_matches_recorded_pytorchvideo_output_on_seeded_weights(pipeline):
    features = pipeline.extractors.get_by_name("i3d_r50")(
        np.stack([create_random_texture(seed, 256) for seed in range(8)])
    )[MAIN_PART][0]
    assert features[:6] == pytest.approx([0.0479, 5.7884, 0.2391, 7.3906, 1.9810, 0.7646], abs=2e-3)


def test_xclip_matches_transformers_model(pipeline):
    from transformers import AutoModel

    extractor, frames = (
        pipeline.extractors.get_by_name("xclip"),
        np.stack([create_random_texture(seed, 224) for seed in range(8)]),
    )
    pixels = (
        torch.tensor((frames / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
        .float()
        .permute(0, 3, 1, 2)
    )
    with torch.inference_mode():
        model = AutoModel.from_pretrained(extractor.weights.fetch_files())
        expected = model(input_ids=torch.tensor([[49406, 49407]]), pixel_values=pixels[None]).video_embeds
    assert compute_min_cosine_similarity([extractor(frames)[MAIN_PART]], [expected.numpy()]) >= 0.9999


@pytest.mark.parametrize(("name", "resize_size"), [("resnet101", 232), ("tsn", 256)])
def test_resnet_matches_timm_on_pretrained_weights(name, resize_size, checkpoints, photo_path, tmp_path):
    import timm
    from torchvision.transforms._presets import ImageClassification

    path = checkpoints[-1].partition("=")[2]
    (reference := timm.create_model("resnet50").eval()).load_state_dict(
        state_dict := safetensors.torch.load_file(path)
    )
    with torch.inference_mode():
        image = ImageClassification(crop_size=224, resize_size=resize_size)(Image.open(photo_path))[None]
        expected = reference.forward_head(reference.forward_features(image), pre_logits=True).numpy()
    if name == "tsn":
        torch.save(convert_to_mmaction(state_dict), path := tmp_path / "tsn.pth")
    pipeline = ExtractionPipeline(Settings(checkpoint=[f"{name}={path}"], precision="fp32"))
    assert np.abs(extract_main_features(pipeline, name, photo_path)[:1] - expected).max() < 1e-3
    pipeline.close()


def test_i3d_matches_recorded_reference_output(sample_data_directory):
    oracle = json.loads((sample_data_directory / "i3d_oracle.json").read_text())
    state_dict = {}
    for key, shape in oracle["shapes"].items():
        z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        scaled_weights = z * np.sqrt(2 / np.prod(shape[1:])) if key.endswith("conv3d.weight") else 0.1 * z
        state_dict[key] = torch.tensor(
            1 + 0.1 * abs(z) if key.endswith(("bn.weight", "running_var")) else scaled_weights
        ).float()
    layers = load_validated_state_dict(Inception3d().layers, state_dict, ignored_prefixes=("logits.",))
    for frame_count, expected in oracle["expected_by_frame_count"].items():
        frames = np.random.RandomState(int(frame_count)).uniform(-1, 1, (1, 3, int(frame_count), 224, 224))
        with torch.inference_mode():
            mixed_5c_output = layers(torch.tensor(frames).float())
        assert list(mixed_5c_output.shape) == expected["mixed_5c_shape"]
        assert (
            np.abs(mixed_5c_output.mean((0, 2, 3, 4)).numpy() - expected["mean_over_time_and_space"]).max()
            < 1e-3
        )


def test_checkpoint_with_missing_tensor_is_rejected():
    with pytest.raises(MemorabilityError, match="wrong shape: bias"):
        load_validated_state_dict(torch.nn.Linear(2, 2), {"weight": torch.zeros(2, 2)})


def test_checkpoint_cannot_execute_code(tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": FileCreatingPayload()}, tmp_path / "a.pth")
    with pytest.raises(MemorabilityError, match="not a weights-only checkpoint"):
        read_state_dict(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_checkpoint_with_mmaction2_history_loads_without_calling_getattr(tmp_path, monkeypatch):
    class HistoryBuffer:
        def mean(self):
            pass

    # In mmengine 0.10, each history buffer references its class's methods, which pickle loads with `getattr`.
    module_name = "mmengine.logging.history_buffer"
    HistoryBuffer.__module__ = HistoryBuffer.mean.__module__ = module_name
    HistoryBuffer.__qualname__, HistoryBuffer.mean.__qualname__ = "HistoryBuffer", "HistoryBuffer.mean"
    for name in ("mmengine", "mmengine.logging", module_name):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(HistoryBuffer=HistoryBuffer))
    history = HistoryBuffer()
    vars(history).update(_log_history=np.array([0.5]), statistics_methods={"mean": HistoryBuffer.mean})
    message_hub = {"log_scalars": {"loss": history}, "runtime_info": {"best_score": np.float64(0.7)}}
    torch.save(
        {"state_dict": {"weight": torch.ones(2)}, "message_hub": message_hub}, path := tmp_path / "a.pth"
    )
    assert b"getattr" in path.read_bytes() and read_state_dict(path)["weight"].tolist() == [1, 1]

    class GetattrPayload:
        def __reduce__(self):
            return getattr, (torch.ones(1), "shape")

    torch.save({"state_dict": {"weight": GetattrPayload()}}, path)
    with pytest.raises(MemorabilityError, match="not a weights-only checkpoint"):
        read_state_dict(path)


def test_frame_deduplication_merges_near_duplicates_but_keeps_local_changes():
    frames = np.stack([create_random_texture(0, 224) // 2] * 3)
    frames[1] += 1
    frames[2, :12, :12] = 255
    assert deduplicate_consecutive_items(frames, 2.0)[1].tolist() == [0, 0, 1]
