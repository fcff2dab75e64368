"""Modules that people write themselves."""

import copy
import random

import peft
import sbp
import torch
import zoo
from checks import AUTO, OnRanks, close, drawn, plan_of, shard, whole
from torch import nn
from torch.nn import functional as F


class Of(nn.Module):
    """A module of some others, and a function."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y=None):
        return self.function(self, x, y)


def linears(*names):
    return {name: nn.Linear(8, 8) for name in names}


def classifier():
    def block(width, stride):
        conv = nn.Conv2d(width, 8, 3, stride, 1, groups=2)
        return nn.Sequential(conv, nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2, 1))

    def forward(m, x, y):
        x = F.interpolate(m.norm(m.blocks(x)), scale_factor=2.0)
        x = F.adaptive_avg_pool2d(m.up(x), 2).flatten(1)
        return F.cross_entropy(m.head(x), y, label_smoothing=0.1)

    parts = dict(blocks=nn.Sequential(block(4, 1), block(8, 2)), norm=nn.GroupNorm(2, 8))
    parts |= dict(up=nn.ConvTranspose2d(8, 6, 2, 2), head=nn.Linear(24, 5))
    return Of(forward, **parts), {"x": torch.randn(6, 4, 7, 7), "y": torch.randint(5, (6,))}


def encoder():
    """PyTorch's own, which has its positions first."""

    def forward(m, x, y):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        x = m.encoder(m.table(x).transpose(0, 1), mask, is_causal=True)
        return F.nll_loss(m.head(x).log_softmax(-1).permute(1, 2, 0), y)

    layer = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, activation="gelu")
    parts = dict(table=nn.Embedding(11, 16, 2), head=nn.Linear(16, 11))
    parts["encoder"] = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Of(forward, **parts), {"x": torch.randint(11, (4, 6)), "y": torch.randint(11, (4, 6))}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


def tricks():
    def forward(m, x, y):
        h = m.first(x)
        with torch.no_grad():
            scale = h.abs().amax(-1, keepdim=True)
            m.seen.add_(1)
            m.mean.lerp_(h.mean((0, 1)), 0.5)
        h = h / scale + Reversed.apply(h, 0.5) + h.detach() * m.gain
        h[:, 0] = 0
        h[..., 2:4] *= 3
        tail = h[:, -1]
        h += torch.randn_like(h) + m.loose
        values, places = h.topk(3, dim=1)
        h = torch.stack([values.sum(1), h.gather(1, places).prod(1), tail], 1).flip(1).cumsum(1)
        h = F.normalize(F.glu(h.repeat(1, 2, 1)), dim=-1)
        h = torch.einsum("bsd,de->bse", h.roll(1, 1), m.second.weight[:, :4].T)
        picked = h[torch.arange(len(h)), y]
        return F.mse_loss(picked, x[:, 0]) + (h.var(1) @ m.gain).mean()

    model = Of(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8), idle=nn.Linear(2, 2))
    model.gain, model.loose = nn.Parameter(torch.randn(8)), torch.randn(8)
    model.register_buffer("seen", torch.zeros((), dtype=torch.int64))
    model.register_buffer("mean", torch.zeros(8))
    return model, {"x": torch.randn(4, 5, 8), "y": torch.tensor([0, -1, 2, 5])}


@torch.library.custom_op("tests::mix", mutates_args=())
def mix(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1) * 2


mix.register_fake(torch.empty_like)
mix.register_autograd(lambda _, gradient: mix(gradient))


class OwnModels(OnRanks):
    def setUp(self):
        super().setUp()
        torch.manual_seed(4)

    def test_they_give_the_unsharded_loss_gradients_and_buffers(self):
        for make in classifier, encoder, tricks:
            self.check(*make(), [AUTO, *drawn(2)])

    def test_an_unknown_op_is_replicated_and_named_until_it_has_a_rule(self):
        model = Of(lambda m, x, _: m.out(mix(m.into(x))), into=nn.Linear(8, 8), out=nn.Linear(8, 2))
        inputs, data = {"x": torch.randn(8, 8)}, {"strategy": "data", "mesh": 4}
        (line,) = plan_of(model, inputs, data).warnings
        self.assertRegex(line, r"tests.mix is unknown, so it runs replicated .* costs at least \d")
        rules = {"model.rules": {"tests.mix": "...d->...d whole=d"}}
        plan = plan_of(model, inputs, data, **rules)
        (op,) = (op for op in plan.data["ops"] if op["type"] == "tests.mix")
        self.assertEqual((plan.warnings, op["outputs"][0]["layout"]), ([], "(S(0))"))
        self.check(model, inputs, [data])
        self.check(model, inputs, [data], **rules)

    def test_adapters_and_frozen_weights_are_honoured(self):
        for name, targets in ("qwen3", "all-linear"), ("mixtral", ["q_proj", "w1", "w2", "w3"]):
            model, inputs = zoo.tiny(zoo.MODELS[name])
            config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
            model = peft.get_peft_model(model, config)
            trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
            self.assertEqual(plan_of(model, inputs).data["trainable_parameter_count"], trained)
            self.check(model, inputs, [{"strategy": "fsdp", "mesh": 4}, *drawn(count=1)])

    def test_a_loss_may_use_the_models_own_and_its_other_outputs(self):
        def loss_of(model, inputs):
            outputs = model(**inputs)
            return 2 * outputs.loss + whole(outputs.logits).square().mean()

        self.check(*zoo.tiny(zoo.llama), drawn(count=1), loss_of)

    def test_dropout_is_the_same_in_copies_and_replays_and_differs_between_shards(self):
        block = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5), nn.Linear(64, 64, bias=False))
        model = nn.Sequential(block, copy.deepcopy(block))
        x = torch.ones(4, 64)
        found = []
        for mode in "none", "full":
            parallel = {"mesh": "2x2", "strategy": "data", "recompute": mode}
            sharded = shard(model, plan_of(model, {"input": x}, parallel))
            torch.manual_seed(torch.distributed.get_rank())
            first, second = whole(sharded(x)), whole(sharded(x))
            first.sum().backward()
            found.append(whole(sharded[0][0].weight.grad))
            self.assertEqual(len(torch.cat([first, second]).unique(dim=0)), 8)
        close(found[1], found[0], "gradient")
        model = Of(lambda m, x, _: ((h := m.inner(x)).sum(), h), inner=model)
        sharded = shard(model, plan_of(model, {"x": x}, {"pins": {"*": "B"}, "mesh": 4}))
        torch.manual_seed(torch.distributed.get_rank())
        copies = [None] * 4
        torch.distributed.all_gather_object(copies, sharded(x)[1].to_local().tolist())
        self.assertEqual(copies, copies[:1] * 4)
        close(sharded.eval()(x)[1], model.eval()(x)[1], "evaluation")

    def test_what_cannot_be_exported_points_to_the_users_line(self):
        class Branches(nn.Linear):
            def forward(self, x):
                return x @ self.weight if x.sum() > 0 else x

        class Selects(nn.Linear):
            def forward(self, x):
                return (h := x @ self.weight)[h > 0].sum()

        class Fails(nn.Linear):
            def forward(self, x):
                return x[:, :3] @ self.weight

        for kind, cause in (Branches, "the values"), (Selects, "the values"), (Fails, "fails"):
            line = kind.forward.__code__.co_firstlineno + 1
            with self.assertRaisesRegex(sbp.InputError, f"own_models.py:{line}: `return .*{cause}"):
                plan_of(kind(4, 4), {"x": torch.ones(4, 4)})
        with self.assertRaisesRegex(sbp.InputError, "give examples for its forward"):
            sbp.plan(nn.Linear(2, 2), {"cluster.device": "cpu"})

    def test_a_sum_may_split_a_dimension_of_one_element_that_an_operand_lacks(self):
        model = Of(lambda m, x, _: m.first(x[None]) + m.second(x), **linears("first", "second"))
        self.check(model, {"x": torch.randn(4, 8)}, [{"mesh": 4, "pins": {"add": "S0"}}])

    def test_more_of_pytorchs_modules_and_idioms_work(self):
        def assigns(m, x, _):
            h = m.first(x)
            m.mean = 0.9 * m.mean + h.detach().mean(0)
            m.mean.data.mul_(2)
            device = "cuda" if torch.compiler.is_exporting() else "cpu"
            positions = torch.arange(8, device=device)[m.order]
            return m.second(h + (h.sign() - h).data + positions) / m.second.weight.data.norm()

        kept = Of(assigns, **linears("first", "second"))
        kept.order = nn.Parameter(torch.randperm(8), requires_grad=False)
        kept.register_buffer("mean", torch.zeros(8))
        twice = Of(
            lambda m, x, _: m.norm(m.first(x)) * m.norm(m.cell(x, m.cell(x))),
            **linears("first") | {"norm": nn.BatchNorm1d(8), "cell": nn.GRUCell(8, 8)},
        )
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        diagonal = Of(lambda m, x, _: m.inner(x).diag(), inner=spectral)
        for model in kept, twice, diagonal:
            self.check(model, {"x": torch.randn(6, 8)}, drawn(count=1))
        self.check(nn.EmbeddingBag(11, 8), {"input": torch.randint(11, (6, 4))}, [AUTO])

    def test_tensors_are_filled_at_random_as_on_one_device(self):
        def forward(m, x, _):
            one = 0 * m.first(x) + 1
            channels = F.dropout2d(one[..., None, None], 0.25)[..., 0, 0]
            return channels, torch.distributions.Normal(3 * one, 2).rsample()

        model, x = Of(forward, **linears("first")), torch.randn(1024, 8)
        channels, normal = map(whole, shard(model, plan_of(model, {"x": x}))(x))
        found = [(channels == 0).float().mean(), channels.mean(), normal.mean(), normal.std()]
        close(torch.stack(found), torch.tensor([0.25, 1, 3, 2]), "moments", share=0.03)

    def test_a_call_reads_and_sets_the_models_attributes(self):
        def forward(m, x, _):
            h = m.first(x) / m.temperature
            m.penalty = h.square().mean()
            m.seen.append(h.detach())
            return h.cos().mean()

        model, x = Of(forward, temperature=1.0, seen=[], **linears("first")), torch.randn(4, 8)
        sharded = shard(model, plan_of(model, {"x": x}))
        for own in model, sharded:
            for own.temperature in 1.0, 0.5:
                own.seen.clear()
                loss = own(x) + own.penalty
                own.temperature = None
                loss.backward()
        self.check_gradients(sharded, model)
        close(torch.stack(sharded.seen), torch.stack(model.seen), "seen")

    def test_what_would_go_wrong_unseen_is_refused(self):
        def hooks(m, x, _):
            (h := m.first(x)).register_hook(torch.neg)
            return h

        def clamps(m, x, _):
            (h := m.first(x)).data.clamp_(0, 1)
            return h

        inputs = {"x": torch.randn(4, 8)}
        for forward, words in (
            (hooks, "register_hook.*a hook would not run"),
            (clamps, "behind autograd's back"),
            (lambda m, x, _: m.first(x) * random.random(), "generator of Python or NumPy"),
        ):
            model = Of(forward, **linears("first"))
            with self.assertRaisesRegex(sbp.InputError, words):
                shard(model, plan_of(model, inputs))(**inputs)
        model = Of(lambda m, x, _: m.first(x).sum(), **linears("first"))
        early = torch.optim.SGD(model.parameters())
        sbp.torch.apply(plan_of(model, inputs), model)
        for action, words in (
            (early.step, "make it after"),
            (lambda: model(**inputs).backward(inputs=[model.first.bias]), "without inputs"),
            (lambda: model.first(inputs["x"]), "only the whole"),
            (lambda: (model.add_module("head", nn.Linear(2, 2)), model(**inputs)), "head.* is new"),
            (lambda: (model.first.bias.register_hook(torch.neg), model(**inputs)), "no hooks"),
        ):
            with self.assertRaisesRegex(sbp.InputError, words):
                action()
