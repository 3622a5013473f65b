"""Configs merge as documented, and each mistake is named."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.ranks import OVERLAYS, config_from

from megatron_easyppo.config import dump_config, flatten, load_config
from megatron_easyppo.config.loading import KEYS, SHIPPED
from megatron_easyppo.errors import UserError

STORED = Path(__file__).parent / "fixtures/format_1"
REQUIRED = ["model.path=m", "data.train=d"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_files_merge_from_left_to_right_and_overrides_come_last():
    Path("a.yaml").write_text("run: {steps: 5, seed: 1, keep_last: 7}\nactor:\n  lr: 3e-6\ncritic:\n")
    Path("b.yaml").write_text("run: {steps: 6, seed: 2}\nadvantage.lambda: 0.5")
    config = load_config(["a.yaml", "run.seed=3", "b.yaml", "critic.lr=1E-5", *REQUIRED])
    assert (config.run.keep_last, config.run.steps, config.run.seed) == (7, 6, 3)
    assert (config.actor.lr, config.critic.lr, config.advantage.lambda_) == (3e-6, 1e-5, 0.5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(encoding):
    Path("a.yaml").write_bytes("run:\r\n  steps: 5\r\n".encode(encoding))
    assert load_config(["a.yaml", *REQUIRED]).run.steps == 5


@pytest.mark.parametrize("name", ["2024", "1e5", "a: b #1", "no", "lr=1e-6 $x"])
def test_paths_arrive_intact_and_the_saved_config_loads_anywhere(name, tmp_path, monkeypatch):
    Path(name).touch()
    config = load_config([f"run.dir={name}", f"data.train={name}", f"data.prompt_key={name}", "model.path=org/name"])
    assert [config.run.dir] == config.data.train == [str(tmp_path / name)]
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    monkeypatch.chdir("/")
    assert load_config([str(tmp_path / "saved.yaml")]) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["actor.lr_warmup=3"], "unknown key actor.lr_warmup; did you mean actor.lr_warmup_steps?"),
        (["steps=3"], "did you mean run.steps?"),
        (["actor=3"], "actor is a section"),
        (["run.steps=1", "run.steps=2"], "run.steps is repeated"),
        (["run.steps=0"], "the command line: run.steps = 0"),
        (["run.steps=true"], "run.steps = True"),
        (["actor.lr=.nan"], "actor.lr"),
        (["data.eval=[a"], "data.eval=[a, line 1"),
        (["model.dtype=float16"], "use bfloat16"),
        (["model.fp8=true"], "'blockwise'"),
        (["rollout.tensor_parallel=[1, 2]", "rollout.replicas=3"], "lists 2 replicas"),
        (["rollout.temperature=0"], "rollout.temperature"),
        (["rollout.samples_per_prompt=1"], "critic.noise_normalize"),
        (["critic.keep_groups_whole=true", "rollout.prompts_per_step=3"], "only 3 groups"),
        (["task.reward_range=[1, 0]"], "[lowest, highest]"),
        (["actor.loss=gpso"], "did you mean gspo?"),
        (["critic.loss=mine.py"], "FILE.py:FUNCTION"),
        (["critic.loss=null"], "gae needs a critic's values"),
        (["algorithm/grpo", "advantage.estimator=vapo"], "vapo needs a critic's values"),
        (["algorithm/grpo", "rollout.samples_per_prompt=1"], "estimator=grpo needs a spread of returns"),
        (["algorithm/grpo", "critic.loss=hl_gauss"], "grpo uses no critic: set critic.loss=null"),
        (["algorithm/grpo", "critic.noise_normalize=true"], "this method has no critic"),
        (["algorithm/grpo", "critic.filter_truncated=true"], "this method has no critic"),
        (["algorithm/grpo", "advantage.lambda=0.9"], "set advantage.lambda=1.0"),
        (["algorithm/dr_grpo", "advantage.whiten=true"], "its own baseline and scale"),
        (["algorithm/hl_gauss", "critic.value_clip=0.2"], "has no value clip"),
        (["algorithm/sapo", "actor.dual_clip=3"], "has no dual clip"),
        (["algorithm/flash_reinforce", "actor.epochs=2"], "one update for each batch"),
        (["algorithm/flash_reinforce", "actor.importance_cap=2"], "already corrects for the sampler"),
        (["algorithm/flash_reinforce", "rollout.dynamic_sampling=true"], "dynamic_sampling needs a spread"),
        (["algorithm/flash_reinforce", "rollout.prompts_per_step=1"], "needs several responses"),
        (["quikstart"], "quickstart"),
        (["my.yml"], "/my.yml does not exist"),
        (["grpo"], "did you mean algorithm/grpo?"),
        (["algorithm=grpo"], "such as algorithm/grpo"),
        (["trainer.total_epochs=1"], "docs/verl.md"),
        (["+run.steps=3"], "as in run.steps=10"),
        (["run.steps", "=", "3"], "as in run.steps=10"),
        ([str(STORED / "run")], "run/config.yaml"),
        ([str(STORED / "prompts.jsonl")], "did you mean data.train="),
        ([str(STORED / "reward.py")], "did you mean task.reward="),
    ],
)
def test_mistakes_on_the_command_line(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config([*arguments, *REQUIRED])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("actor:\n  lr: 1\n  lr: 2", "my.yaml, line 3: the key lr is repeated"),
        ("actr: {lr: 1}", "my.yaml: unknown key actr; did you mean actor?"),
        ("run:\n\tsteps: 3", "my.yaml, line 2"),
        ("- run", "my.yaml must map"),
        ("critic: {lr: fast}", "my.yaml: critic.lr = 'fast'"),
        ("", "model.path is required\ndata.train is required"),
    ],
)
def test_mistakes_in_a_file(text, message):
    Path("my.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(["my.yaml"])


def test_the_default_floor_follows_the_reward_range_and_the_group_size():
    assert config_from({}).std_floor == 0.125
    assert config_from({"task.reward_range": [-1, 1]}).std_floor == 0.25
    assert config_from({"critic.std_floor": 0.075}).std_floor == 0.075


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_easyppo_overlay_undoes_every_other(overlay):
    plain, changed = load_config(["quickstart"]), load_config(["quickstart", f"algorithm/{overlay}"])
    assert (changed == plain) == (overlay == "easyppo")
    assert load_config(["quickstart", f"algorithm/{overlay}", "algorithm/easyppo"]) == plain


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_leaves_nothing_of_another_method_even_in_a_saved_config(overlay):
    alone = load_config([f"algorithm/{overlay}", *REQUIRED])
    Path("saved.yaml").write_text(dump_config(alone))
    assert load_config(["saved.yaml"]) == alone
    for other in OVERLAYS:
        assert load_config([f"algorithm/{other}", f"algorithm/{overlay}", *REQUIRED]) == alone
    for other in ("dapo", "gspo", "vapo", "hl_gauss", "a2c"):
        Path("saved.yaml").write_text(dump_config(load_config([f"algorithm/{other}", *REQUIRED])))
        assert load_config(["saved.yaml", f"algorithm/{overlay}"]) == alone


@pytest.mark.parametrize("recipe", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_an_overlay_changes_no_model_data_or_length_of_a_recipe(recipe):
    plain = flatten(load_config([recipe, *REQUIRED]))
    for overlay in OVERLAYS:
        combined = flatten(load_config([recipe, f"algorithm/{overlay}", *REQUIRED]))
        changed = {key for key in plain if combined[key] != plain[key]}
        others = {key for key in changed if not key.startswith(("advantage.", "actor.", "critic."))}
        allowed = {"dapo": {"rollout.dynamic_sampling"}, "flash_reinforce": {"rollout.samples_per_prompt"}}
        assert others == allowed.get(overlay, set())


@pytest.mark.parametrize("overlay", ["easyppo", "ppo", "ppo_actor_filter", "ppo_joint_filter"])
def test_the_overlays_of_the_three_fixes_keep_a_users_tuning(overlay):
    Path("my.yaml").write_text("{actor: {loss: ppo, kl_coef: 0, mini_batches: 2}, advantage: {lambda: 0.9}}")
    config = load_config(["my.yaml", "algorithm/ppo", f"algorithm/{overlay}", *REQUIRED])
    assert (config.actor.kl_coef, config.actor.mini_batches, config.advantage.lambda_) == (0, 2, 0.9)


def test_a_switch_alone_turns_off_the_defaults_that_it_has_no_use_for():
    config = config_from({"advantage.estimator": "grpo", "critic.parallel.tensor": 2})
    assert (config.critic.loss, config.advantage.whiten, config.critic_only_steps) == (None, False, 0)
    assert list(config.layouts) == ["parallel"]


def test_the_manual_gives_every_key_with_its_default():
    manual = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    documented = {}
    for names, default in re.findall(r"^\| ((?:`\w+\.\w+`,? ?)+)\| (`.*?`|required) \|", manual, re.MULTILINE):
        documented |= dict.fromkeys(re.findall(r"`(.*?)`", names), default.strip("`"))
    assert sorted(documented) == sorted(KEYS)
    given = [f"{key}={default}" for key, default in documented.items() if default != "required"]
    assert flatten(load_config(given + REQUIRED)) == flatten(load_config(REQUIRED))


def test_a_config_error_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from megatron_easyppo.cli import main; main(['train', 'x.y=1'])"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("overrides", "recomputed"),
    [
        ([], 14),
        (["model.recompute_activations=true"], 32),
        (["model.recompute_activations=false"], 0),
        (["model.recompute_layers=3", "model.recompute_activations=true"], 3),
    ],
)
def test_recompute_activations_replaces_a_recipes_count_of_layers(overrides, recomputed):
    assert load_config(["aime", *overrides], "plan").model.recomputed_layers(32) == recomputed
