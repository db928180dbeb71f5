"""The built-in rewards of images and videos: with tiny random models, real ones, and servers."""

import base64
import io
import json
import re
import runpy
import shutil
from contextlib import closing
from urllib.parse import parse_qs

import numpy as np
import pytest
import tiny
import torch
import transformers
from harness import ROOT
from PIL import Image, ImageDraw, ImageFont
from servers import Server

from slurmrl.config.errors import BadInput
from slurmrl.config.references import other_models
from slurmrl.config.schema import Config, Reward
from slurmrl.data.store import Row
from slurmrl.models.files import freeze_model, locate_model
from slurmrl.models.vision.preprocessor import pillow_processor
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.builtin import make_builtin
from slurmrl.rewards.pool import RewardPool
from slurmrl.rewards.server import load
from slurmrl.rewards.visual.geneval import conditions_met
from slurmrl.rewards.visual.ocr import likeness

SIGLIP, DETR = "google/siglip-base-patch16-224", "facebook/detr-resnet-50"
VIDEOS = np.random.default_rng(0).integers(0, 256, (2, 3, 24, 32, 3), np.uint8)
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LAYERS |= {"num_hidden_layers": 1}


def started(fn, seconds=60, **args):
    return load(Reward(fn, args=args, timeout_seconds=seconds), 1, 1)


def of(prompt, *images, **columns):
    return Batch(Row(prompt, columns=columns), pixels=np.stack(images))


def make_encoder(folder, kind):
    tokenizer, side = tiny.make_tokenizer(), {"height": 16, "width": 16}
    tokenizer.pad_token = "<unk>"
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 12}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"image_size": 16, "patch_size": 8}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        text_config=LAYERS | text, vision_config=LAYERS | vision
    )
    getattr(transformers, f"{kind}Model")(config).save_pretrained(folder)
    images = pillow_processor(kind.lower(), kind)(size=side, crop_size=side)
    getattr(transformers, f"{kind}Processor")(images, tokenizer).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_clip_is_the_models_cosine_whatever_shares_the_call(tmp_path, kind):
    clip = started("clip", path=make_encoder(tmp_path, kind))
    model = transformers.AutoModel.from_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)

    def cosine(prompt, pixels):
        tokens = processor.tokenizer([prompt], padding="max_length", max_length=12)
        cut = {name: torch.tensor(values)[:, :12] for name, values in tokens.items()}
        text = model.get_text_features(**cut).pooler_output
        image = model.get_image_features(**processor(images=pixels, return_tensors="pt"))
        return torch.cosine_similarity(text, image.pooler_output).item()

    long = "zebras " * 40
    short, cut, videos = clip.together(
        [of("cat", *VIDEOS[0]), of(long, VIDEOS[1, 0]), of("cat", *VIDEOS)]
    )
    assert short.values == pytest.approx([cosine("cat", image) for image in VIDEOS[0]], abs=1e-5)
    assert cut.values == pytest.approx([cosine(long, VIDEOS[1, 0])], abs=1e-5)
    assert videos.values[0] == pytest.approx(np.mean(short.values), abs=1e-5)
    assert len({*short.values, *cut.values}) == 4


@pytest.mark.full
def test_a_converted_open_clip_checkpoint_scores_as_open_clip_does(tmp_path):
    open_clip = pytest.importorskip("open_clip")
    base = make_encoder(tmp_path / "base", "CLIP")
    settings = transformers.CLIPConfig.from_pretrained(base)
    processor = transformers.AutoProcessor.from_pretrained(base)
    layers, words = {"layers": 1, "width": 16, "mlp_ratio": 1}, settings.text_config.vocab_size
    vision = layers | {"head_width": 8, "image_size": 16, "patch_size": 8}
    text = layers | {"heads": 2, "context_length": 12, "vocab_size": words}
    model = open_clip.CLIP(settings.projection_dim, vision, text, quick_gelu=True).eval()
    for parameter in model.parameters():  # or a norm could be taken for another
        parameter.data.normal_(std=0.5)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "hps.pt")
    convert = runpy.run_path(str(ROOT / "scripts/convert_open_clip.py"))["convert"]
    convert(tmp_path / "hps.pt", base, tmp_path / "hps")

    padded = {"padding": "max_length", "max_length": 12, "return_tensors": "pt"}
    inputs = processor(images=[*VIDEOS[0]], text=["cat"], **padded)
    images, texts, _ = model(inputs.pixel_values, inputs.input_ids)
    scores = started("clip", path=str(tmp_path / "hps"))(of("cat", *VIDEOS[0])).values
    assert scores == pytest.approx((images @ texts[0]).tolist(), abs=1e-5) and np.std(scores) > 1e-4


def test_geneval_runs_a_detector_and_refuses_what_it_could_never_find(tmp_path, model):
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    sizes = dict.fromkeys(["encoder_layers", "decoder_layers"], 1)
    sizes |= dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 16)
    config = transformers.DetrConfig(
        backbone_config=backbone, num_queries=3, id2label={0: "cat", 1: "remote"}, **sizes
    )
    detector = transformers.DetrForObjectDetection(config)
    detector.class_labels_classifier.bias.data[1] = 50  # it sees three remotes everywhere
    detector.save_pretrained(path := str(tmp_path / "detector"))
    pillow_processor("detr", "Detr")(size={"height": 32, "width": 32}).save_pretrained(path)
    colors = make_encoder(tmp_path / "colors", "Siglip")
    geneval = started("geneval", path=path, color_path=colors)

    def verdict(*include):
        result = geneval(of("p", VIDEOS[0, 0], include=list(include)))
        return result.values[0], result.details["acc"][0]

    three = {"class": "tv remote", "count": 3}
    assert verdict(three) == (1, 1) and verdict(three, {"class": "cat", "count": 1}) == (0.5, 0)
    assert verdict(three | {"count": 4}) == (0, 0)
    assert verdict(three | {"color": "red"})[0] >= 0.5
    plain = make_builtin(Reward("geneval", args={"path": path}), 1)
    for include, refusal in [
        (None, "needs the column 'include'"),
        ("cat", "must be a list of {class, count}"),
        ([{"class": "cats", "count": 1}], "knows no class 'cats'. Did you mean"),
        (json.dumps([three | {"color": "red"}]), "needs args.color_path"),
        ([three | {"position": ["above", 0]}], "must refer to an earlier entry"),
    ]:
        with pytest.raises(BadInput, match=re.escape(refusal)):
            plain.check(Row("p", columns={"include": include}))
    wrong = Reward("geneval", args={"path": path, "color_path": str(model)})
    assert [*other_models(Config(rewards=[wrong])).values()] == [path, str(model)]
    with pytest.raises(BadInput, match=r"args\.color_path: .* is not a CLIPModel"):
        make_builtin(wrong, 1).check_models("args")


@pytest.mark.parametrize(
    ("cats", "color", "expected"),
    [
        ([(60, 0, 80, 20)], "red", [True, True, True, True, True]),
        ([(60, 0, 80, 20)], "blue", [True, True, False, True, True]),
        ([(0, 60, 20, 80)], "red", [True, True, True, False, True]),
        ([(6, 0, 26, 20)], "red", [True, True, True, False, True]),  # too close to tell
        ([(60, 0, 80, 20), (0, 60, 20, 80)], "red", [True, True, True, True, False]),
        ([], "red", [True, False, False, False, True]),
    ],
)
def test_each_count_color_and_position_is_a_condition(cats, color, expected):
    cat = {"class": "cat", "count": 1, "color": "red", "position": ["right of", 0]}
    columns = {"include": [{"class": "dog", "count": 1, "color": None, "position": None}, cat]}
    row = Row("p", columns=columns | {"exclude": [{"class": "cat", "count": 2}]})
    assert (
        conditions_met(row, {"dog": [(0, 0, 20, 20)], "cat": cats}.get, lambda *_: color)
        == expected
    )
    assert not any(conditions_met(row, lambda _: [], lambda *_: color))


def test_ocr_counts_edits_and_needs_a_text_to_look_for():
    reads = ["the KIT TEN shop", "sitting", "kiten", "", "x" * 50]
    assert [likeness("Kitten", read) for read in reads] == pytest.approx([1, 3 / 6, 5 / 6, 0, 0])
    with pytest.raises(BadInput, match="no text in double quotes"):
        make_builtin(Reward("ocr"), 1).check(Row('a sign that says " "'))
    with pytest.raises(BadInput, match="is empty"):
        make_builtin(Reward("ocr", args={"text_key": "t"}), 1).check(Row("p", columns={"t": " "}))


def decoded(url):
    return np.array(Image.open(io.BytesIO(base64.b64decode(url.split("png;base64,")[1]))))


def test_remote_and_the_vision_judge_send_the_exact_pixels():
    def answer(request):
        if request.path == "/chat/completions":
            return 200, {"choices": [{"message": {"content": "Score: 7"}}]}
        return 200, {"rewards": [0.5] * len(json.loads(request.body)["samples"])}

    with Server(answer) as server:
        remote = started("remote", url=server.url)
        assert remote(of("p", *VIDEOS)).values == remote(of("p", *VIDEOS[:, 0])).values == [0.5] * 2
        judge = started("vision_judge", url=server.url, model="m", frames=2)
        assert judge(of("a red cat", VIDEOS[0])).values == [0.7]
    videos, images, asked = (json.loads(request.body) for request in server.requests)
    assert np.array_equal([[*map(decoded, each["frames"])] for each in videos["samples"]], VIDEOS)
    assert np.array_equal([decoded(each["image"]) for each in images["samples"]], VIDEOS[:, 0])
    *shown, question = asked["messages"][0]["content"]
    assert np.array_equal([decoded(part["image_url"]["url"]) for part in shown], VIDEOS[0, ::2])
    assert "a red cat" in question["text"] and "Score: N" in question["text"]


def cosmos(*replies):
    """Answers each pull with the next reply, where None is "not yet", and repeats the last."""
    left = list(replies)

    def answer(request):
        if request.path == "/api/reward/enqueue":
            return 200, {"uuid": "u1"}
        assert parse_qs(request.body.decode()) == {"uuid": ["u1"], "type": ["dance"]}
        reply = left.pop(0) if len(left) > 1 else left[0]
        return (200, reply) if reply else (400, {"message": "Not found"})

    return Server(answer)


def test_remote_speaks_to_a_cosmos_service(monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    scores = {"scores": {"motion": [1, 2], "overall": [-9, 0.5], "groups": {"a": [0, 0]}}}
    args = {"cosmos": "dance", "api_key_env": "KEY", "clamp": [-5, 5], "columns": {"tags": "tag"}}
    with cosmos(None, None, scores) as server:
        remote = started("remote", url=server.url, score_key="overall", **args)
        result = remote(of("p", *VIDEOS, tag="t"))
        remote(of("p", *VIDEOS[:, 0], tag="t"))
        with pytest.raises(BadInput, match=r"score_key must name .*: motion, overall"):
            started("remote", url=server.url, **args)(of("p", *VIDEOS, tag="t"))
    assert result.values == [-5, 0.5] and result.details == {"motion": [1, 2]}
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer secret"}
    videos, images, _ = (io.BytesIO(r.body) for r in server.requests if "enqueue" in r.path)
    shared = {"prompts": ["p", "p"], "reward_fn": {"dance": 1}, "tags": ["t", "t"]}
    rates = [{"video_fps": 16}] * 2
    assert json.loads(videos.readline()) == shared | {"media_type": "video", "video_infos": rates}
    assert json.loads(images.readline()) == shared | {"media_type": "image"}
    assert np.array_equal(np.load(videos), np.einsum("bthwc->bcthw", VIDEOS))
    assert np.array_equal(np.load(images), VIDEOS[:, 0])


@pytest.mark.parametrize(
    ("reply", "message"),
    [(None, "or has no reward 'dance'"), ({"error": "bad", "scores": None}, "dance failed: bad")],
)
def test_a_cosmos_service_that_gives_no_scores_is_explained(reply, message):
    with cosmos(reply) as server, pytest.raises(BadInput, match=message):
        started("remote", 1 if reply is None else 60, url=server.url, cosmos="dance")(
            of("p", *VIDEOS)
        )


def photo(name):
    """One of the photographs that matplotlib and scikit-learn ship."""
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_image

    if name == "person":
        return Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((400, 468))
    return Image.fromarray(load_sample_image(f"{name}.jpg")).resize((400, 468))


@pytest.mark.full
def test_real_siglip_tells_which_photo_a_prompt_describes(tmp_path):
    freeze_model(locate_model(SIGLIP), tmp_path)  # as a job gets it
    clip, photos = started("clip", path=str(tmp_path)), [*map(photo, ["person", "china", "flower"])]
    prompts = ["a naval officer in uniform", "a chinese pagoda", "an orange flower"]
    results = clip.together([of(prompt, *photos) for prompt in prompts])
    assert [np.argmax(result.values) for result in results] == [0, 1, 2]


def detr_without_timm(folder):
    """The published weights, under the names of transformers' own ResNet."""
    from safetensors.torch import load_file, save_file

    source, renamed = locate_model(DETR), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if ".conv_encoder.model." in name:
            name = re.sub(r"model\.(conv|bn)1", r"model.embedder.embedder.\1", name)
            name = re.sub(
                r"layer(\d)\.(\d)\.",
                lambda m: f"encoder.stages.{int(m[1]) - 1}.layers.{m[2]}.",
                name,
            )
            name = re.sub(r"\.(conv|bn)(\d)", lambda m: f".layer.{int(m[2]) - 1}.{m[1]}", name)
            name = name.replace("downsample.0", "shortcut.conv").replace(
                "downsample.1", "shortcut.bn"
            )
            name = name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
        renamed[name] = tensor
    save_file(renamed, folder / "model.safetensors")
    settings = json.loads((source / "config.json").read_text())
    resnet = {"model_type": "resnet", "out_features": ["stage4"]}
    settings |= {"backbone": None, "use_timm_backbone": False, "backbone_config": resnet}
    (folder / "config.json").write_text(json.dumps(settings))
    shutil.copy(source / "preprocessor_config.json", folder)
    return str(folder)


@pytest.mark.full
def test_real_detr_and_siglip_judge_counts_positions_and_colors(tmp_path):
    geneval = started("geneval", path=detr_without_timm(tmp_path), color_path=SIGLIP)
    person, sign = photo("person"), Image.new("RGB", (400, 468), "skyblue")
    drawing = ImageDraw.Draw(sign)
    drawing.rectangle((192, 300, 208, 468), "gray")
    drawing.regular_polygon((200, 180, 150), 8, fill="red", outline="white", width=8)
    drawing.text((200, 180), "STOP", "white", ImageFont.load_default(92), "mm", stroke_width=2)

    def passes(images, *include, **columns):
        result = geneval(of("p", np.hstack(images), include=list(include), **columns))
        return result.details["acc"] == [1]

    one, stop = {"class": "person", "count": 1}, {"class": "stop sign", "count": 1}
    only_one = {"exclude": [one | {"count": 2}]}
    assert passes([person, sign], one, **only_one) and not passes([person] * 2, one, **only_one)
    assert passes([person] * 2, one | {"count": 2}) and not passes([photo("flower")], one)
    right = stop | {"position": ["right of", 0]}
    assert passes([person, sign], one, right) and not passes([sign, person], one, right)
    assert passes([sign], stop | {"color": "red"}) and not passes([sign], stop | {"color": "green"})


@pytest.mark.full
def test_real_ocr_reads_a_sign():
    pytest.importorskip("rapidocr")
    signs = [Image.new("RGB", (512, 256), "skyblue") for _ in range(3)]
    for sign, text in zip(signs, ["Fresh Bread", "Frosh Broad", ""], strict=True):
        ImageDraw.Draw(sign).text((60, 90), text, "black", ImageFont.load_default(60))
    with closing(RewardPool(Config(rewards=[Reward("ocr")]), 1)) as pool:
        scores = pool.submit(of('a sign that says "fresh bread"', *signs)).result()
    assert scores.totals == pytest.approx([1, 0.8, 0])
