"""`fuse` on Transformers' own models, tiny and random."""

import copy
import functools
import inspect
import json
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import warp_rnnt
from warp_rnnt.compat.transformers import set_loss_options

transformers = pytest.importorskip("transformers", minversion="5.9")

from .helpers import (  # noqa: E402
    BLANK,
    KINDS,
    NEMOTRON,
    PAD,
    assert_same,
    by_recurrence,
    fused_masks,
    fused_twin,
    gradients,
    never_built,
    says_once,
    tiny_batch,
    tiny_model,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:warp_rnnt.fuse")]
TDT = "ParakeetForTDT"


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(params=KINDS)
def stock(request):
    return tiny_model(request.param)


def step(model, **options):
    torch.manual_seed(1)
    return gradients(model, model(**tiny_batch(unwrapped(model)), **options).loss)


def unwrapped(model):
    return next(x for x in model.modules() if "joint" in x._modules)


def assert_fused_like(stock, fused, tolerance=1e-5, **options):
    with never_built():
        found = step(fused, **options)
    assert_same(found, step(stock, **options), tolerance)


def test_the_loss_and_every_gradient(device, stock):
    assert_fused_like(stock.to(device), fused_twin(stock))


def test_fuse_returns_its_argument_and_may_be_called_again():
    model = tiny_model(TDT)
    stock, holder = copy.deepcopy(model), nn.ModuleList([model])
    assert warp_rnnt.fuse(model) is model
    classes = type(model), type(model.joint)
    assert warp_rnnt.fuse(holder) is holder
    assert (type(model), type(model.joint)) == classes
    assert_fused_like(stock, model)
    assert type(stock(**tiny_batch(stock)).logits) is torch.Tensor


@pytest.mark.parametrize("model", [nn.Linear(2, 2), "parakeet", None])
def test_an_unknown_model(model):
    with pytest.raises(
        TypeError, match=r"(?s)holds no transducer.*ParakeetForTDT.*TransducerJoint"
    ):
        warp_rnnt.fuse(model)


@pytest.mark.parametrize("activation", ["gelu", "silu", "swish", "tanh", "leaky_relu", "linear"])
def test_activations(activation):
    stock = tiny_model(TDT, hidden_act=activation)
    assert_fused_like(stock, fused_twin(stock))


def test_options_of_the_loss():
    stock, options = tiny_model(TDT), {"sigma": 0.05, "reduction": "sum"}
    assert_fused_like(stock, fused_twin(stock), **options)
    stock.loss_function = functools.partial(stock.loss_function, **options)
    assert_fused_like(stock, fused_twin(stock))


@pytest.mark.parametrize("order", ["before fuse", "after fuse"])
@pytest.mark.parametrize("wrapper", ["none", "PEFT", "compiled", "a holder"])
def test_options_are_set_through_a_wrapper(wrapper, order):
    stock, model = tiny_model(TDT), tiny_model(TDT)
    stock.loss_function = functools.partial(stock.loss_function, sigma=0.05, reduction="sum")
    if wrapper == "PEFT":
        stock, model = (with_adapter(x, **ADAPTERS["lora"]) for x in (stock, model))
    outer = {"compiled": torch.compile, "a holder": nn.Sequential}.get(wrapper, lambda x: x)(model)
    set_loss_options(warp_rnnt.fuse(outer) if order == "after fuse" else outer, sigma=0.05)
    set_loss_options(outer, reduction="sum")
    assert_fused_like(stock, warp_rnnt.fuse(model))


def test_options_that_would_do_nothing_are_refused():
    model = tiny_model(TDT)
    for options in {"reduction": "average"}, {"sigma": float("nan")}:
        with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
            set_loss_options(model, **options)
    with pytest.raises(TypeError, match=r"holds none of .*ParakeetForTDT"):
        set_loss_options(model.encoder, sigma=0.02)
    model.loss_function = print
    with pytest.raises(ValueError, match="loss_function of your own"):
        set_loss_options(model, sigma=0.02)
    with pytest.raises(ValueError, match="only TDT has it"):
        set_loss_options(fused_twin(tiny_model("ParakeetForRNNT")), sigma=0.02)


def test_a_loss_of_the_users_own_is_kept():
    stock = tiny_model(TDT)
    stock.loss_function = lambda token_logits, **unused: token_logits.square().mean()
    with says_once("`square`"):
        assert_same(step(fused_twin(stock)), step(stock), 0)


def test_subclasses():
    class Renamed(transformers.ParakeetForTDT):
        pass

    class WithItsOwnLoss(Renamed):
        def loss_function(self, token_logits, duration_logits, **rest):
            ours = warp_rnnt.compat.transformers.ParakeetForTDTLoss
            return 2 * ours(token_logits, duration_logits, **rest)

    stock = tiny_model(TDT)
    for subclass, factor in (Renamed, 1), (WithItsOwnLoss, 2):
        model = warp_rnnt.fuse(subclass(stock.config))
        model.load_state_dict(stock.state_dict())
        with never_built():
            assert_same(step(model), {name: factor * x for name, x in step(stock).items()})


@pytest.mark.parametrize("kind", NEMOTRON)
def test_nemotron_trains(device, kind):
    model = tiny_model(kind, blank=13087).to(device)
    batch = tiny_batch(model)
    batch["labels"][0, 1] = batch["decoder_input_ids"][0, 2] = (
        PAD  # not padding, since a label follows
    )
    labels = batch.pop("labels")
    frames = model.get_audio_features(batch["input_features"], batch["attention_mask"])
    indices = labels, frames.attention_mask.sum(-1), torch.tensor([3, 1])
    expected = gradients(model, by_recurrence(model(**batch).logits, *indices, 13087))
    warp_rnnt.fuse(model)
    for padding in PAD, 13087, -100:
        labels[1, 1:] = padding
        with never_built():
            output = model(**batch, labels=labels)
            assert_same(gradients(model, output.loss), expected)
    assert output.logits.shape[3] == 13088


def with_adapter(model, kind="LoraConfig", **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    model = peft.get_peft_model(model, getattr(peft, kind)(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:  # LoRA's B begins at 0, which would hide errors
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


ADAPTERS = {
    "lora": {"target_modules": ["head", "q_proj"], "r": 2},
    "dora": {"target_modules": ["head"], "r": 2, "use_dora": True},
    "ia3": {"kind": "IA3Config", "target_modules": ["head"], "feedforward_modules": []},
    "loha": {"kind": "LoHaConfig", "target_modules": ["head"], "r": 2},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["head"]},
    "saved joint": {"target_modules": ["q_proj"], "modules_to_save": ["joint"]},
}


@pytest.mark.parametrize("order", ["before fuse", "after fuse"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters(name, order):
    stock, options = tiny_model(TDT), ADAPTERS[name]
    if order == "after fuse":
        fused = with_adapter(fused_twin(stock), **options)
    stock = with_adapter(stock, **options)
    assert_fused_like(stock, fused if order == "after fuse" else fused_twin(stock))


def test_lora_with_dropout_is_fused_only_in_evaluation():
    stock = with_adapter(tiny_model(TDT), target_modules=["head"], lora_dropout=0.5)
    fused = fused_twin(stock.train())
    with fused_masks():
        steps = [step(stock) for _ in range(2)]
    with says_once("lora_dropout=0"):
        for expected in steps:
            assert_same(step(fused), expected)
    assert_fused_like(stock.eval(), fused.eval())


def replace_joint(model):
    torch.manual_seed(3)
    model.joint = transformers.models.parakeet.modeling_parakeet.ParakeetTDTJointNetwork(
        model.config
    )


CHANGES = {
    "weight norm": lambda m: nn.utils.parametrizations.weight_norm(m.joint.head),
    "spectral norm": lambda m: nn.utils.parametrizations.spectral_norm(m.joint.head),
    "pruned": lambda m: prune.l1_unstructured(m.joint.head, "weight", 0.5),
    "tied": lambda m: setattr(m.decoder.embedding, "weight", m.joint.head.weight),
    "scaling hook": lambda m: m.joint.register_forward_hook(lambda _, __, x: x * 0.5),
    "activation": lambda m: setattr(m.joint, "activation", nn.Tanh()),
    "new joint": replace_joint,
    "frozen joint": lambda m: m.joint.requires_grad_(False),
    "only the joint": lambda m: m.requires_grad_(False).joint.requires_grad_(),
    "only the bias": lambda m: m.requires_grad_(False).joint.head.bias.requires_grad_(),
    "only the decoder": lambda m: m.requires_grad_(False).decoder.requires_grad_(),
    "checkpointing": lambda m: m.gradient_checkpointing_enable(),
    "reentrant": lambda m: m.gradient_checkpointing_enable({"use_reentrant": True}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_fuse(name):
    stock = tiny_model(TDT)
    fused = fused_twin(stock)
    step(fused)
    for model in stock, fused:
        torch.manual_seed(2)
        CHANGES[name](model)
    assert_fused_like(stock, fused)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("`tanh`", lambda m: m.joint.head.register_forward_hook(lambda _, __, x: x.tanh())),
        ("`clamp`", lambda m: m.joint.register_forward_hook(lambda _, __, x: x.clamp(max=0.5))),
        ("`mish`", lambda m: setattr(m.joint, "activation", nn.Mish())),
        (
            "backward hook",
            lambda m: m.joint.head.register_full_backward_hook(lambda _, x, __: (2 * x[0],)),
        ),
    ],
)
def test_a_change_that_cannot_be_fused(reason, change):
    stock = tiny_model(TDT)
    fused = fused_twin(stock)
    step(fused)
    change(stock), change(fused)
    with says_once(reason):
        for _ in range(2):
            assert_same(step(fused), step(stock))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_half_precision_is_as_close_to_float32_as_the_stock_model(device, stock, how, lora):
    stock = stock.to(device)
    stock = with_adapter(stock, **ADAPTERS["lora"]) if lora else stock
    fused = fused_twin(stock)

    def all_gradients(model, autocast=False):
        """Of several batches, since one tiny batch's error is mostly luck."""
        found = []
        for seed in range(8):
            with torch.autocast(device.type, torch.bfloat16, autocast):
                output = model(**tiny_batch(unwrapped(model), seed))
            found += [x.flatten() for x in gradients(model, output.loss).values() if x is not None]
        return torch.cat(found), output.logits.dtype

    exact, _ = all_gradients(stock)

    def error(model):
        decoder = unwrapped(model.bfloat16() if how == "bfloat16" else model).decoder.float()
        in_float32 = torch.autocast(device.type, enabled=False)(decoder.forward)
        # Not every CPU has a half-precision LSTM.
        decoder.forward = lambda *x, **keywords: in_float32(*x, **keywords).bfloat16()
        found, dtype = all_gradients(model, how == "autocast")
        assert dtype == torch.bfloat16
        return (found - exact).norm()

    with never_built():
        ours = error(fused)
    theirs = error(stock)
    assert 0 < ours < 1.25 * theirs


@pytest.mark.parametrize("part", ["model", "joint"])
def test_compile(stock, part):
    torch.compiler.reset()
    fused = fused_twin(stock)
    (fused if part == "model" else fused.joint).compile(backend="aot_eager")
    for _ in range(2):
        assert_fused_like(stock, fused)
    batch = tiny_batch(stock)
    torch.testing.assert_close(fused(**batch).logits, stock(**batch).logits)


def test_outputs_logits_and_decoding(stock):
    fused, batch = fused_twin(stock.eval()), tiny_batch(stock)
    assert torch.equal(fused(**batch).logits, stock(**batch).logits)
    assert torch.equal(fused(**batch, return_dict=False)[-1], stock(**batch, return_dict=False)[-1])
    audio = {name: batch[name] for name in ("input_features", "attention_mask")}
    for model in stock, fused:
        model.generation_config.decoder_start_token_id = BLANK
        model.generation_config.suppress_tokens = list(
            range(BLANK + 1, model.joint.head.out_features)
        )
    decoded = [model.generate(**audio, max_new_tokens=9).sequences for model in (fused, stock)]
    assert torch.equal(*decoded)


def test_align(device):
    stock = tiny_model(TDT).to(device).eval()
    fused, batch = fused_twin(stock), tiny_batch(stock)
    indices = batch.pop("labels"), torch.tensor([7, 5]), torch.tensor([3, 1])
    options = {"blank": BLANK, "durations": stock.config.durations}
    with never_built():
        found = warp_rnnt.align(fused(**batch).logits, *indices, **options)
    torch.testing.assert_close(found, warp_rnnt.align(stock(**batch).logits, *indices, **options))
    with pytest.raises(ValueError, match="durations"):
        warp_rnnt.align(fused(**batch).logits, *indices, blank=BLANK)


def test_save_pretrained_writes_the_same_files(stock, tmp_path):
    fused = fused_twin(stock)
    assert list(fused.state_dict()) == list(stock.state_dict())
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    assert repr(fused) == repr(stock)
    files = []
    for name, model in ("stock", stock), ("fused", fused):
        model.save_pretrained(tmp_path / name)
        files.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert files[0] == files[1]
    assert json.loads(files[1]["config.json"])["architectures"] == [type(stock).__name__]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_and_apart(stock, duplicate):
    fused = fused_twin(stock)
    twin = duplicate(fused)
    nn.init.zeros_(fused.joint.head.weight)
    assert_fused_like(stock, twin)


@pytest.mark.parametrize("kind", [*KINDS, NEMOTRON[0]])
def test_a_pickle_names_only_paths_that_stay(kind):
    data = pickle.dumps(fused_twin(tiny_model(kind)), protocol=2)
    names = {str(x) for op, x, _ in pickletools.genops(data) if "warp_rnnt" in str(x)}
    loss = "NemotronAsrLoss" if kind in NEMOTRON else f"{kind}Loss"
    expected = "warp_rnnt._fuse restore", f"warp_rnnt.compat.transformers {loss}"
    assert names == {*expected, "_warp_rnnt_toolkit"}


def test_a_pickle_trains_in_a_new_process(tmp_path):
    stock = tiny_model(TDT)
    torch.save((fused_twin(stock), tiny_batch(stock)), tmp_path / "model.pt")
    script = (
        "import sys, torch; model, batch = torch.load(sys.argv[1], weights_only=False); "
        "output = model(**batch); print(type(output.logits).__name__, output.loss.item())"
    )
    command = [sys.executable, "-c", script, str(tmp_path / "model.pt")]
    name, loss = subprocess.check_output(command, text=True).split()
    assert name == "FusedTensor"
    assert float(loss) == pytest.approx(step(stock)["loss"].item(), rel=1e-5)
