"""`plan` answers from config.json alone."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import released
from support.ranks import cli, config_from

from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.cluster.placement import place
from megatron_easyppo.commands.plan import host
from megatron_easyppo.commands.plan.planner import GIB, Planner, warn_if_an_update_may_not_fit
from megatron_easyppo.commands.plan.summary import as_text, summarise
from megatron_easyppo.commands.train import train
from megatron_easyppo.config import load_config
from megatron_easyppo.errors import UserError
from megatron_easyppo.sampling.vllm.cache_size import most_sequences
from megatron_easyppo.trainer.memory import trained_models
from megatron_easyppo.weights.folder import ModelFolder

ROOT = Path(__file__).parents[2]
# Published dimensions, and the parameters that they make.
PUBLISHED = {
    "llama3_1_70b": (
        transformers.LlamaConfig,
        {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
        {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072},
        70_553_706_496,
    ),
    "one_gpu": (
        transformers.Qwen3Config,
        {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
        {"num_key_value_heads": 8, "vocab_size": 151936, "tie_word_embeddings": True},
        596_049_920,
    ),
}


def plan(*words, gpu="h100", gpus=None, host_gib=None):
    return summarise(Planner(load_config(list(map(str, words)), "plan"), gpu, gpus, 8, host_gib))


@pytest.fixture
def folders(tmp_path):
    for recipe, (kind, widths, others, _) in PUBLISHED.items():
        kind(**widths, **others).save_pretrained(tmp_path / recipe)
    return tmp_path


@pytest.mark.parametrize(
    "name", ["Llama-3.1-8B", "Qwen2.5-7B", "Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-9B", "Qwen3.5-27B"]
)
def test_parameter_counts_are_those_of_transformers(public_data, name):
    folder = public_data / "models" / name
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder).get_text_config()
        )
    summary = plan(f"model.path={folder}")
    assert summary["actor"]["parameters"] == built.num_parameters()
    assert summary["critic"]["parameters"] == built.model.num_parameters() + built.config.hidden_size + 1


def test_lora_on_one_h100_trains_and_saves_what_peft_would(public_data):
    import peft

    folder = public_data / "models/Qwen3-8B"
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        adapters, _ = peft.get_peft_model(
            base, peft.LoraConfig(r=32, target_modules="all-linear")
        ).get_nb_trainable_parameters()
    summary = plan("qwen3_8b_lora", f"model.path={folder}")
    assert summary["fits"] and summary["hardware"]["gpus"] == 1
    assert summary["actor"]["trained_parameters"] == adapters
    assert summary["checkpoint_bytes"] == 12 * (2 * adapters + base.config.hidden_size + 1)
    assert not plan("qwen3_8b_lora", f"model.path={folder}", "critic.lora_rank=0")["fits"]


def assert_fits_as_the_manual_launches_it(recipe, folder, gpu="h100"):
    summary = plan(recipe, f"model.path={folder}", gpu=gpu)
    nodes = re.search(rf"^sbatch --nodes=(\d+) .* {recipe} ", (ROOT / "docs/scaling.md").read_text(), re.MULTILINE)
    assert summary["fits"] and summary["hardware"]["nodes"] == int(nodes[1])
    return summary


@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        *((recipe, "Qwen3.5-9B") for recipe in ("aime", "frontiercs", "search_r1")),
        ("qwen3_5_27b", "Qwen3.5-27B"),
        ("qwen3_30b_a3b", "Qwen3-30B-A3B"),
    ],
)
def test_the_recipes_fit(public_data, recipe, name):
    assert_fits_as_the_manual_launches_it(recipe, public_data / "models" / name)


@pytest.mark.parametrize(("recipe", "gpu"), [("llama3_1_70b", "h100"), ("one_gpu", "a100-40")])
def test_the_recipes_for_published_dimensions_fit(folders, recipe, gpu):
    summary = assert_fits_as_the_manual_launches_it(recipe, folders / recipe, gpu)
    assert summary["actor"]["parameters"] == PUBLISHED[recipe][-1]


@pytest.mark.parametrize(
    ("recipe", "name", "gpu", "gpus", "host_gib"),
    [("glm4_5_air", "GLM-4.5-Air", "h100", 64, 1000), ("deepseek_v3", "DeepSeek-V3", "h200", 256, 2000)],
)
def test_the_largest_recipes_fit_with_their_replayed_routing(tmp_path, recipe, name, gpu, gpus, host_gib):
    (tmp_path / "config.json").write_text(json.dumps(released.CONFIGS[name]))
    planner = Planner(load_config([recipe, f"model.path={tmp_path}"], "plan"), gpu, None, 8, host_gib)
    estimate = planner.estimate(planner.config)
    assert (estimate.problems, sum(planner.nodes)) == ([], gpus)
    assert f"--nodes={gpus // 8} launch/train.sbatch {recipe} " in (ROOT / "docs/scaling.md").read_text()
    assert planner.actor.parameters == released.PARAMETERS[name]

    # A byte for each of 8 experts in each layer. Each of 8 ranks has its replica's share, and the node two batches'.
    batch = 512 * 10240 * len(planner.actor.architecture.layers) * 8
    without = planner.estimate(planner.config.with_changes({"actor.routing_replay": False}))
    expected = 8 * batch / planner.config.parallel.data + 2 * batch / len(planner.nodes)
    assert estimate.host_bytes - without.host_bytes == pytest.approx(expected)
    assert estimate.gpu_bytes["actor"] > without.gpu_bytes["actor"]


@pytest.fixture
def rlhf(tmp_path):
    """The recipe, with the published dimensions of Qwen2.5-7B for its policy and of Qwen3-1.7B for its reward model."""
    policy = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
    transformers.Qwen2Config(num_hidden_layers=28, vocab_size=152064, **policy).save_pretrained(tmp_path / "policy")
    widths = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    head = {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
    transformers.Qwen3Config(num_hidden_layers=28, **widths, **head).save_pretrained(tmp_path / "reward_model")
    return ["rlhf", f"model.path={tmp_path / 'policy'}", f"task.reward_model={tmp_path / 'reward_model'}"]


def test_the_rlhf_recipe_fits_one_node(rlhf):
    summary = plan(*rlhf)
    assert summary["fits"] and summary["hardware"]["nodes"] == 1
    assert (summary["actor"]["parameters"], summary["reward_model"]["parameters"]) == (7_615_616_512, 1_720_577_024)
    assert "reward   1,720,577,024 parameters" in as_text(summary)


def test_a_reward_model_takes_host_memory_or_else_the_gpus(rlhf):
    served, weights = "task.reward_model=http://127.0.0.1:8000", 2 * 1_720_577_024
    local, without = plan(*rlhf), plan(*rlhf[:-1], served)
    assert "reward_model" not in without and "reward" not in without["gpu_bytes"]
    assert local["host_bytes"] - without["host_bytes"] == pytest.approx(8 * weights)
    assert local["gpu_bytes"].pop("reward") > weights + 5 * GIB and local["gpu_bytes"] == without["gpu_bytes"]

    local, without = (plan(*rlhf[:-1], "rollout.placement=separate", last, gpus=16) for last in (rlhf[-1], served))
    assert local["host_bytes"] == without["host_bytes"]
    assert local["gpu_bytes"]["critic"] - without["gpu_bytes"]["critic"] == pytest.approx(1.1 * weights)


def test_a_reward_model_of_any_architecture_enters_the_verdict(rlhf, tmp_path):
    widths = {"hidden_size": 8192, "intermediate_size": 32768, "num_hidden_layers": 48}
    head = {"architectures": ["Gemma2ForSequenceClassification"], "num_labels": 1}
    transformers.Gemma2Config(**widths, **head).save_pretrained(tmp_path / "large")
    summary = plan(*rlhf[:-1], f"task.reward_model={tmp_path / 'large'}")
    assert not summary["layouts"] and [problem[:22] for problem in summary["problems"]] == ["the reward phase needs"]


def test_a_starting_job_counts_its_reward_model_in_host_memory(rlhf, model, monkeypatch):
    config = config_from({"model.path": model})
    architecture = ModelFolder(model).architecture
    job = trained_models(config, architecture, architecture), place(config, [0]), 0
    monkeypatch.setattr(host, "host_memory_limit", lambda: GIB)
    host.require_host_memory(config, *job)
    with pytest.raises(UserError, match=r"needs 6.4 GiB of host memory"):
        host.require_host_memory(config_from({"model.path": model, "task.reward_model": rlhf[-1].split("=")[1]}), *job)


def test_a_job_that_does_not_fit_is_given_overrides_that_do(folders):
    model = f"model.path={folders / 'llama3_1_70b'}"
    summary = plan(model, gpus=32)
    assert not summary["fits"] and summary["gpu_bytes"]["actor"] > 79 * GIB and summary["layouts"]
    assert "The job does not fit" in as_text(summary)
    for layout in summary["layouts"][:: len(summary["layouts"]) // 2]:
        pasted = plan(model, *layout["overrides"], gpus=32)
        assert pasted["fits"] and pasted["gpu_bytes"] == layout["gpu_bytes"]
    assert "No layout fits" in as_text(plan(model, gpus=1))


def test_the_batch_arithmetic(folders):
    words = ["plan", "one_gpu", f"model.path={folders / 'one_gpu'}", "run.steps=100", "parallel.data=2"]
    summary = json.loads(cli(*words, "--json").stdout)
    actor, critic = summary["actor"], summary["critic"]
    assert summary["rollout"]["responses_per_step"] == actor["responses_per_update"] == 16 * 8
    assert (actor["updates"], critic["updates"], critic["micro_batches_per_update"]) == (100 - 30, 4 * 100, 16)
    assert summary["checkpoint_bytes"] == 12 * (actor["parameters"] + critic["parameters"])


def test_a_layout_that_cannot_run_is_refused_with_one_that_can(folders):
    model = f"model.path={folders / 'one_gpu'}"
    with pytest.raises(UserError, match=r"parallel.tensor is 3.*\nOn 8 GPUs this fits: parallel.tensor=1"):
        plan(model, "parallel.tensor=3", gpus=8)
    with pytest.raises(UserError, match="must be a number of GiB or one of h100"):
        plan(model, gpu="voodoo")
    with pytest.raises(UserError, match=r"raise parallel.data \(null takes every GPU\)"):
        plan(model, "parallel.data=8", gpus=16)
    with pytest.raises(UserError, match="leaves no room for a prompt"):
        plan(model, "rollout.max_response_tokens=32768")


def test_the_manuals_example_with_overrides_pasted_after_its_flags(public_data):
    example = re.search(r"^megatron-easyppo (plan .*)", (ROOT / "docs/scaling.md").read_text(), re.MULTILINE)[1]
    pasted = [f"model.path={public_data / 'models/Qwen3.5-9B'}", "--json", "rollout.prompts_per_step=64"]
    summary = json.loads(cli(*example.split(), *pasted).stdout)
    assert summary["fits"] and summary["hardware"]["nodes"] == 2
    assert summary["rollout"]["responses_per_step"] == 64 * 16


def test_the_plan_follows_the_method(folders):
    words = ["one_gpu", f"model.path={folders / 'one_gpu'}", "run.steps=100", "model.offload=false"]
    ppo, binned, dapo = (plan(*words, f"algorithm/{name}") for name in ("ppo", "hl_gauss", "dapo"))
    assert binned["critic"]["parameters"] - ppo["critic"]["parameters"] == 100 * (1024 + 1)
    assert "critic" not in dapo and "critic " not in as_text(dapo)
    assert (dapo["actor"]["updates"], dapo["checkpoint_bytes"]) == (4 * 100, 12 * dapo["actor"]["parameters"])
    assert ppo["gpu_bytes"]["actor"] - dapo["gpu_bytes"]["actor"] > 18 * ppo["critic"]["parameters"]


def test_host_memory_enters_the_verdict_and_the_suggestions(folders):
    words = ["llama3_1_70b", f"model.path={folders / 'llama3_1_70b'}"]
    needed = plan(*words)["host_bytes"] / GIB
    assert needed * GIB > 2 * 14 * PUBLISHED["llama3_1_70b"][-1] / 4  # two models' weights and Adam, on four nodes
    assert plan(*words, host_gib=needed + 1)["fits"]
    tight = json.loads(cli("plan", *words, f"--host-memory={needed - 1}", "--json").stdout)
    assert not tight["fits"] and tight["problems"] == [f"a node needs {needed:,.1f} GiB of host memory"]
    assert all(layout["host_bytes"] <= tight["hardware"]["host_bytes"] for layout in tight["layouts"])
    assert "must be a number of GiB" in cli("plan", *words, "--host-memory=nan", status=2).stderr


def test_a_job_that_its_node_cannot_hold_is_refused_before_it_starts(settings, monkeypatch):
    monkeypatch.setattr(host, "host_memory_limit", lambda: 2**20)
    # It would take over pytest's signals.
    monkeypatch.setattr("megatron_easyppo.cluster.launcher.Signals", lambda: None)
    with pytest.raises(UserError, match=r"GiB of host memory on this node.*sbatch --mem"):
        train(config_from(settings), Allocation())
    assert not settings["run.dir"].exists()


def test_the_fewest_recomputed_layers_that_fit_are_suggested(folders):
    words = ["one_gpu", f"model.path={folders / 'one_gpu'}", "model.micro_batch_tokens=32768"]
    summary = plan(*words, gpu="a100-40")
    fewest = summary["recompute_layers"]
    assert not summary["fits"] and 0 < fewest < 28 and f"model.recompute_layers={fewest} is" in as_text(summary)
    assert summary["layouts"][0]["overrides"] == [f"model.recompute_layers={fewest}"]
    for layers, fits in ((fewest, True), (fewest - 1, False)):
        pasted = [f"model.recompute_layers={layers}", "model.recompute_activations=true"]
        assert plan(*words, *pasted, gpu="a100-40")["fits"] == fits
    everything = plan(*words, "model.recompute_activations=true")["gpu_bytes"]
    assert plan(*words, "model.recompute_layers=99")["gpu_bytes"] == everything


def test_a_server_is_asked_for_no_more_sequences_than_it_has_recurrent_states_for(public_data):
    planner = Planner(load_config([f"model.path={public_data / 'models/Qwen3.5-27B'}"], "plan"), "h100", 8, 8)
    # 48 layers with 48 heads of 128 x 128 in fp32, in what 80% of the GPU leaves beside the weights.
    states = (0.8 * 79 * GIB - 2 * planner.actor.parameters) / (48 * 48 * 128 * 128 * 4)
    assert states / 2 < most_sequences(planner.actor, planner.config, 1, 79 * GIB) < states < 512
    assert most_sequences(planner.actor, planner.config, 4, 79 * GIB) == 512


def test_a_starting_job_is_warned_of_an_update_that_plan_would_not_fit(folders, monkeypatch):
    planner = Planner(load_config(["one_gpu", f"model.path={folders / 'one_gpu'}"], "plan"), "h100", None, 8)
    config, warned = planner.config, []
    estimate = planner.estimate(config)
    monkeypatch.setattr(
        "megatron_easyppo.commands.plan.planner.log.warning", lambda _, model, *__: warned.append(model)
    )
    for spare, expected in ((GIB, []), (-GIB // 2, ["actor"])):
        warn_if_an_update_may_not_fit(config, planner.models, estimate.placement, estimate.gpu_bytes["actor"] + spare)
        assert warned == expected
