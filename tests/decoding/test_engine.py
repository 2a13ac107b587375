"""The engine's answers against transformers', and how sequences share a batch."""

import pytest
import tiny
import torch
from families import FAMILIES

import nibbletune as nt
from nibbletune.decoding.answer import Answer
from nibbletune.decoding.engine import Engine
from nibbletune.decoding.forward import ForwardStepper
from nibbletune.decoding.native import NativeStepper
from nibbletune.decoding.sampling import Sampling

HAS_KERNELS = nt.kernels.backend_for(torch.empty(0)).name != "reference"
NATIVE = {"Llama 3", "Qwen2.5", "Qwen3", "Qwen3-VL", "Gemma 2", "Gemma 3 270M and 1B", "Gemma 3"}
NATIVE |= {"Qwen2.5-VL", "Mistral 7B and Nemo", "SmolLM3", "SmolVLM"}
WITH_A_STATE = {"Qwen3-Next", "Qwen3.5", "Qwen3.5 MoE", "Granite 4", "LFM2", "Nemotron-H"}
WITH_A_STATE |= {"Falcon-H1"}
OPENING = list(range(30, 52))
PROMPTS = [[9], [*OPENING, 5, 6], [7, 8, 9, 10, 11], [*OPENING, 7], [*OPENING, 5, 6], [4] * 70]
ROUTES = ["native", "forward", "stock"]


def greedy(model, prompt, count):
    """Stock transformers, with no cache."""
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
            tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def written(engine, answers):
    answers = list(answers)
    assert {*engine.run(answers)} == {*answers} and not engine.busy
    return [answer.require_success() or answer.tokens for answer in answers]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (not family.most_used))
        for name, family in FAMILIES.items()
    ],
)
def test_greedy_answers_in_a_batch_are_those_of_transformers(tmp_path, name):
    stock = FAMILIES[name].load(FAMILIES[name].save(tmp_path))
    engine = Engine(tiny.load(tmp_path).requires_grad_(False))
    route = NativeStepper if name in NATIVE and HAS_KERNELS else ForwardStepper
    assert type(engine.stepper) is (type(None) if name in WITH_A_STATE else route)
    limits = [9, 3, 7, 1, 5, 4]
    found = written(engine, map(Answer, PROMPTS, limits, [[]] * 6))
    assert found == list(map(greedy, [stock] * 6, PROMPTS, limits))
    further = PROMPTS[2] + found[2] + [12]  # as a chat goes on
    assert written(engine, [Answer(further, 3, [])]) == [greedy(stock, further, 3)]


@pytest.fixture(scope="module")
def model():
    built = nt.quantize_model(tiny.build_model("mistral", hidden_size=64, intermediate_size=96))
    return tiny.adapt(built).requires_grad_(False)


@pytest.fixture(params=ROUTES)
def engine_for(request, monkeypatch):
    if request.param == "native" and not HAS_KERNELS:
        pytest.skip("it takes the C++ kernels")
    for stepper in (NativeStepper, ForwardStepper)[: ROUTES.index(request.param)]:
        monkeypatch.setattr(stepper, "probed", lambda *_: None)
    return Engine


def tokens_read(engine):
    counts, read = [], engine.stepper.read
    engine.stepper.read = lambda each: counts.append(sum(len(r.tokens) for r in each)) or read(each)
    return counts


def test_a_seeded_answer_does_not_depend_on_the_batch(engine_for, model):
    def answers(seed):
        return [Answer(p, 12, [], Sampling(1.5, seed=seed + len(p) // 24)) for p in PROMPTS]

    engine = engine_for(model)
    together = written(engine, answers(1))
    assert together == [written(engine_for(model), [each])[0] for each in answers(1)]
    assert together[1] == together[4] and together != written(engine, answers(3))


@pytest.mark.parametrize("whole", [[], ["lm_head", "embed_tokens"]], ids=["lora", "whole"])
def test_the_base_and_the_fine_tune_answer_in_turn(engine_for, whole):
    stock = tiny.build_model(tie_word_embeddings=False)
    model = tiny.adapt(tiny.build_model(tie_word_embeddings=False), modules_to_save=whole)
    tiny.perturb(model).requires_grad_(False)
    engines = [engine_for(model), engine_for(model, base=True)]
    answers = [Answer(PROMPTS[2], 8, []) for _ in engines]
    for engine, answer in zip(engines, answers, strict=True):
        engine.add(answer)
    while any(engine.busy for engine in engines):
        for engine in engines:
            engine.step()
    assert [answer.tokens for answer in answers] == [
        greedy(m, PROMPTS[2], 8) for m in (model, stock)
    ]
    assert answers[0].tokens != answers[1].tokens


def test_a_failure_or_a_cancellation_harms_no_other_answer(engine_for, model):
    def fail(token):
        raise OSError("gone")

    ends = []
    good = [Answer(prompt, 6, [], on_end=ends.append) for prompt in PROMPTS[:3]]
    leaving = Answer([5, 6], 99, [], on_token=lambda _: leaving.cancel(), on_end=ends.append)
    bad = [Answer([5, 199], 6, []), Answer([5], 6, [], on_token=fail), Answer([], 6, [])]
    bad.append(Answer([10**6], 6, []))
    engine, table = engine_for(model), model.get_input_embeddings()
    with table.register_forward_pre_hook(lambda _, inputs: fail(0) if 199 in inputs[0] else None):
        list(engine.run([good[0], *bad, leaving, *good[1:]]))
    assert "no embedding" in str(bad[3].error)
    assert [answer.tokens for answer in good] == [greedy(model, p, 6) for p in PROMPTS[:3]]
    assert [answer.end for answer in (*bad, leaving)] == [*["error"] * 4, "cancelled"]
    assert len(leaving.tokens) == 1 and len(ends) == 4 and str(bad[1].error) == "gone"


def test_a_stop_token_ends_an_answer_and_is_not_written(engine_for, model):
    whole = greedy(model, PROMPTS[2], 8)
    stop = whole[4]
    (answer,) = engine_for(model).run([Answer(PROMPTS[2], 8, [stop])])
    assert (answer.end, answer.written) == ("stop", whole[: whole.index(stop)])


@pytest.mark.parametrize("engine_for", ROUTES[:2], indirect=True)
class TestSteps:
    def test_a_shared_beginning_is_read_once(self, engine_for, model):
        engine = engine_for(model)
        counts = tokens_read(engine)
        first = written(engine, [Answer([*OPENING, n], 3, []) for n in (5, 6, 7, 7)])
        assert sum(counts) == len(OPENING) + 4 * 3
        counts.clear()
        written(engine, [Answer([*OPENING, 6, *first[1], 8, 9], 1, [])])
        assert counts == [3]  # the answer's last token was never read

    def test_a_sequence_joins_as_soon_as_another_leaves(self, engine_for, model):
        engine = engine_for(model)
        counts = tokens_read(engine)
        written(engine, [Answer([5], 9, []), *(Answer([n], 1, []) for n in range(6, 99))])
        assert counts == [32, 32, 32, *[1] * 6]

    def test_with_little_memory_sequences_wait_and_lose_nothing(self, engine_for, model):
        engine, held = engine_for(model), []
        engine._most_tokens, engine.stepper.tokens_per_pass = 60, 16
        note = lambda _: held.append([len(row.tokens) for row in engine._rows])  # noqa: E731
        found = written(engine, [Answer(prompt, 25, [], on_token=note) for prompt in PROMPTS])
        assert found == [greedy(model, prompt, 25) for prompt in PROMPTS]
        assert max(map(len, held)) > 1 and all(
            engine.stepper.held(n) <= 64 or len(n) == 1 for n in held
        )

    def test_a_cache_that_cannot_be_copied_fails_only_its_own_answer(self, engine_for, model):
        engine = engine_for(model)
        new_cache = engine.stepper.new_cache
        engine.stepper.new_cache = lambda donor, length: 1 / 0 if length else new_cache()
        answers = [Answer(prompt, 4, []) for prompt in PROMPTS[1:4]]
        list(engine.run(answers))
        assert [answer.end for answer in answers] == ["length", "length", "error"]

    def test_the_engine_goes_on_after_an_interrupted_answer(self, engine_for, model):
        def interrupt(_):
            raise KeyboardInterrupt

        engine, first = engine_for(model), Answer(PROMPTS[1], 9, [], on_token=interrupt)
        with pytest.raises(KeyboardInterrupt):
            written(engine, [Answer([5], 9, []), first])
        assert first.end == "cancelled"
        assert written(engine, [Answer(PROMPTS[1], 4, [])]) == [greedy(model, PROMPTS[1], 4)]

    def test_positions_that_change_with_the_length_are_left_to_transformers(self, engine_for):
        factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "factor": 8.0}
        rope = {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "original_max_position_embeddings": 27,
        }
        model = tiny.build_model(rope_parameters=rope | factors).requires_grad_(False)
        engine = engine_for(model)
        assert engine.stepper
        found = written(engine, [Answer(prompt, 9, []) for prompt in PROMPTS])
        assert found == [greedy(model, prompt, 9) for prompt in PROMPTS]


@pytest.mark.skipif(not HAS_KERNELS, reason="it takes the C++ kernels")
class TestNative:
    def test_integers_are_taken_where_they_gain_or_are_asked_for(self, model, caplog):
        sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
        wide = nt.quantize_model(tiny.build_model(**sizes)).requires_grad_(False)
        choices = [(model, "auto"), (model, "int8"), (wide, "auto"), (wide, "float")]
        assert [Engine(*each).in_integers for each in choices] == [False, True, True, False]
        assert not Engine(tiny.build_model(**sizes).requires_grad_(False), "int8").in_integers
        assert caplog.text.count("changes nothing") == 1

    @pytest.mark.parametrize("settings", [{"use_dora": True}, {"alpha_pattern": {"q_proj": 1}}])
    def test_another_kind_of_adapter_runs_in_the_models_own_forward(self, settings):
        model = tiny.perturb(tiny.adapt(tiny.build_model(), **settings)).requires_grad_(False)
        engine = Engine(model)
        assert type(engine.stepper) is ForwardStepper
        assert written(engine, [Answer(PROMPTS[2], 6, [])]) == [greedy(model, PROMPTS[2], 6)]

    def test_an_adapted_embedding_and_head_are_applied(self):
        model = tiny.adapt(tiny.build_model(), trainable_token_indices=list(range(4, 200)))
        engine = Engine(tiny.perturb(model).requires_grad_(False))
        assert type(engine.stepper) is NativeStepper
        assert written(engine, [Answer(PROMPTS[2], 9, [])]) == [greedy(model, PROMPTS[2], 9)]

    @pytest.mark.parametrize("place", ["model.layers.1.mlp", "model.layers.0", "model.norm"])
    def test_a_limit_that_the_probe_does_not_reach_is_still_seen(self, place):
        model = tiny.build_model().requires_grad_(False)
        module = model.get_submodule(place)
        plain = module.forward
        module.forward = lambda x, **options: plain(x, **options).clamp(max=1e9)
        assert type(Engine(model).stepper) is ForwardStepper

    def test_a_model_that_is_still_trainable_is_recognised_and_left_so(self):
        model = tiny.adapt(tiny.build_model())
        assert type(Engine(model).stepper) is NativeStepper
        assert not any("forward" in vars(module) for module in model.modules())
