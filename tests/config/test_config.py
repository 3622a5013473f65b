"""Configs merge as documented, and each mistake is named."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError
from support.ranks import OVERLAYS, config_from

from megatron_easyppo.config import dump_config, flatten, load_config, resolve
from megatron_easyppo.config.loading import KEYS, SHIPPED
from megatron_easyppo.errors import UserError

STORED = Path(__file__).parents[1] / "fixtures/format_1"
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
        (["algorithm/grpo", "rollout.samples_per_prompt=1"], "estimator=grpo needs several responses"),
        (["algorithm/grpo", "critic.loss=hl_gauss"], "grpo uses no critic: set critic.loss=null"),
        (["algorithm/grpo", "critic.noise_normalize=true"], "this method has no critic"),
        (["algorithm/grpo", "critic.filter_truncated=true"], "this method has no critic"),
        (["algorithm/grpo", "advantage.lambda=0.9"], "set advantage.lambda=1.0"),
        (["algorithm/dr_grpo", "advantage.whiten=true"], "its own baseline and scale"),
        (["algorithm/hl_gauss", "critic.value_clip=0.2"], "has no value clip"),
        (["algorithm/sapo", "actor.dual_clip=3"], "has no dual clip"),
        (["algorithm/flash_reinforce", "actor.epochs=2"], "one update for each batch"),
        (["algorithm/flash_reinforce", "actor.importance_cap=2"], "already corrects for the sampler"),
        (
            ["algorithm/flash_reinforce", "rollout.dynamic_sampling=true"],
            "dynamic_sampling needs several responses",
        ),
        (["algorithm/flash_reinforce", "rollout.prompts_per_step=1"], "needs several responses"),
        (["run.hang_timeout_seconds=1:30"], "run.hang_timeout_seconds = '1:30'"),
        (["rollout.samples_per_prompt=70000"], "rollout.samples_per_prompt = 70000"),
        (["rollout.prompts_per_step=100000"], "rollout.prompts_per_step times"),
        (["eval.samples_per_prompt=100000000"], "eval.samples_per_prompt"),
        (["critic.bins=100000000"], "critic.bins"),
        (["task.workers=100000"], "task.workers"),
        (["task.timeout_seconds=1e300"], "task.timeout_seconds"),
        (["task.truncated_reward=-1"], "task.truncated_reward (-1) lies outside task.reward_range"),
        (["task.failure_reward=-1"], "task.failure_reward (-1) lies outside task.reward_range"),
        (["task.reward=reward.py", "task.reward_model=org/name"], "task.reward and task.reward_model both"),
        (["task.args.=1"], "unknown key task.args."),
        (["task.args.scale=.inf"], "task.args = inf"),
        (["run.accept_changes=[task.rewad]"], "did you mean task.reward?"),
        (["rollout.fp8=per_block", "actor.loss=mine.py:loss"], "actor.importance_cap=null if your own loss does"),
        (["quikstart"], "quickstart"),
        (["my.yml"], "/my.yml does not exist"),
        (["grpo"], "did you mean algorithm/grpo?"),
        (["algorithm=grpo"], "such as algorithm/grpo"),
        (["trainer.total_epochs=1"], "verl's trainer.total_epochs is run.epochs here"),
        (["data.train_batch_size=8"], "is rollout.prompts_per_step here"),
        (["rollout.n=8"], "is rollout.samples_per_prompt here"),
        (["trainer.logger=console"], "docs/verl.md lists"),
        (["data.shuffle=true"], "unknown key data.shuffle; the keys of data are train,"),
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


@pytest.mark.parametrize(("text", "value"), [("010", 10), ("09", 9), ("+007", 7), ("1_000", 1000), ("0x10", 16)])
def test_a_padded_number_is_decimal(text, value):
    Path("my.yaml").write_text(f"run: {{seed: {text}, wandb_project: {text}}}")
    config = load_config(["my.yaml", f"run.steps={text}", *REQUIRED])
    assert (config.run.steps, config.run.seed, config.run.wandb_project) == (value, value, text)


def test_what_only_looks_like_a_date_a_time_or_a_switch_stays_text():
    settings = ["data.template_args={day: 2024-07-26, at: 12:30, id: '09'}", "task.by_source={no: search, 7: search}"]
    config = load_config([*settings, *REQUIRED])
    assert config.data.template_args == {"day": "2024-07-26", "at": "12:30", "id": "09"}
    assert list(config.task.by_source) == ["no", "7"]
    Path("saved.yaml").write_text(dump_config(config))
    assert load_config(["saved.yaml"]) == config


def doubling(start, template):
    """A list of 40 values, each of which holds the one before it twice."""
    return "[" + ", ".join([f"&a0 {start}", *(f"&a{n + 1} {template.format(f'*a{n}')}" for n in range(40))]) + "]"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (doubling("x", "[{0}, {0}]"), "is too large"),
        (doubling("{x: 1}", "{{<<: [{0}, {0}]}}"), "is too large"),
        (f"[&long {'x' * 100_000}{', *long' * 5000}]", "is too large"),
        ("&itself [*itself]", "is too large"),
        ("[" * 5000 + "]" * 5000, "is nested more than"),
        (str([[]] * 5000), "valid string"),
    ],
    ids=["lists", "merges", "long text", "circular", "deep", "many mistakes"],
)
def test_an_oversized_value_is_refused_in_a_short_message_that_names_its_key(value, message):
    Path("my.yaml").write_text(f"data:\n  eval: {value}")
    for argument in ("my.yaml", f"data.eval={value}" if value.startswith("[") else "my.yaml"):
        with pytest.raises(UserError, match=f"data.eval.* {message}") as refusal:
            load_config([argument, *REQUIRED])
        assert len(str(refusal.value)) < 1000


def test_an_alias_shares_settings_and_a_huge_file_is_not_read():
    Path("my.yaml").write_text("actor: &both {lr: 0.5, weight_decay: 0}\ncritic: {<<: *both, lr: 0.25}")
    critic = load_config(["my.yaml", *REQUIRED]).critic
    assert (critic.lr, critic.weight_decay) == (0.25, 0)
    Path("my.yaml").write_text("#" * 2**21)
    with pytest.raises(UserError, match="at most 1 MiB"):
        load_config(["my.yaml", *REQUIRED])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_copied_overlay_means_what_the_original_does(overlay):
    Path("copy.yaml").write_text((SHIPPED / f"algorithm/{overlay}.yaml").read_text() + "actor.lr: 0.5\nrun.steps: 7")
    added = ["actor.lr=0.5", "run.steps=7", *REQUIRED]
    for other in (f"algorithm/{name}" for name in ("ppo", "dapo", "dual_clip", "hl_gauss", "flash_reinforce")):
        assert load_config([other, "copy.yaml", *REQUIRED]) == load_config([other, f"algorithm/{overlay}", *added])
        assert load_config(["copy.yaml", other, *REQUIRED]) == load_config([other, *added])


@pytest.mark.parametrize(
    ("arguments", "clips"),
    [
        (["actor.loss=gspo"], (3e-4, 4e-4)),
        (["algorithm/grpo", "actor.loss=gspo"], (3e-4, 4e-4)),
        (["saved.yaml", "actor.loss=gspo", "actor.dual_clip=null"], (3e-4, 4e-4)),
        (["narrow.yaml", "actor.loss=gspo"], (1e-3, 4e-4)),
        (["actor.loss=gspo", "actor.clip_high=0.2"], (3e-4, 0.2)),
        (["algorithm/gspo", "actor.loss=mine.py:loss"], (3e-4, 4e-4)),
        (["algorithm/gspo", "actor.loss=ppo"], (0.2, 0.28)),
    ],
)
def test_the_clip_range_follows_the_loss(arguments, clips):
    Path("saved.yaml").write_text(dump_config(load_config(REQUIRED)))
    Path("narrow.yaml").write_text("actor.clip_low: 1e-3")
    actor = load_config([*arguments, *REQUIRED]).actor
    assert (actor.clip_low, actor.clip_high) == clips
    assert actor.loss != "gspo" or actor.averaging == "sequence_mean"


@pytest.mark.parametrize("flag", ["--disable-log-stats", "--disable_log_stats", "--disable-log-stat"])
def test_the_vllm_flag_that_would_hide_a_hang_is_refused(flag):
    with pytest.raises(UserError, match=r"rollout\.vllm_args.*must not contain --disable-log-stats"):
        load_config([f"rollout.vllm_args=[--max-num-seqs=64, {flag}]", *REQUIRED])


@pytest.mark.parametrize(
    ("arguments", "cap"),
    [
        ([], None),
        (["rollout.fp8=per_block"], 2),
        (["model.fp8=blockwise"], 2),
        (["rollout.vllm_args=[--kv-cache-dtype, fp8]"], 2),
        (["rollout.vllm_args=[--kv-cache-dtype=auto]"], None),
        (["algorithm/grpo", "rollout.fp8=per_block"], 2),
        (["fp8.yaml", "algorithm/ppo"], 2),
        (["saved.yaml", "rollout.fp8=per_block"], 2),
        (["fp8.yaml", "actor.importance_cap=5"], 5),
        (["fp8.yaml", "actor.importance_cap=null"], None),
        (["fp8.yaml", "algorithm/impala"], None),
        (["fp8.yaml", "algorithm/flash_reinforce"], None),
    ],
)
def test_a_quantized_sampler_is_corrected_for_once(arguments, cap):
    Path("saved.yaml").write_text(dump_config(load_config(REQUIRED)))
    Path("fp8.yaml").write_text("rollout.fp8: per_tensor")
    config = load_config([*arguments, *REQUIRED])
    Path("again.yaml").write_text(dump_config(config))
    assert config.actor.importance_cap == load_config(["again.yaml"]).actor.importance_cap == cap


def test_the_default_value_clip_follows_a_wide_reward_range():
    clips = [config_from({"task.reward_range": ends}).critic.value_clip for ends in ([0, 1], [-1, 1], [0, 100])]
    assert clips == [0.2, 0.2, 10]
    for overlay in ("ppo", "vapo", "dual_clip"):
        assert config_from({"overlay": overlay, "task.reward_range": [0, 100]}).critic.value_clip == clips[-1]
    assert config_from({"task.reward_range": [0, 100], "critic.value_clip": 0.2}).critic.value_clip == 0.2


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


@pytest.mark.parametrize("key", ["task.args", "data.template_args"])
def test_an_override_changes_one_entry_of_a_mapping_or_replaces_it(key):
    def mapping(*arguments):
        return flatten(load_config(["a.yaml", *arguments, *REQUIRED]))[key]

    Path("a.yaml").write_text(f"{key}: {{votes: 3, judge: {{name: small, seed: 1}}}}")
    Path("b.yaml").write_text(f"{key}.votes: 4")
    assert mapping(f"{key}.judge.name=large", "b.yaml") == {"votes": 4, "judge": {"name": "large", "seed": 1}}
    assert mapping("b.yaml", f"{key}={{other: true}}") == {"other": True}
    assert mapping(f"{key}.votes=5", f"{key}={{other: true}}") == {"other": True, "votes": 5}


def test_a_reward_model_may_give_any_finite_reward():
    task = load_config(["task.reward_model=org/name", "task.failure_reward=-9", *REQUIRED]).task
    assert [task.is_in_range(reward) for reward in (-9, 1e6, math.inf, math.nan)] == [True, True, False, False]
    assert not load_config(REQUIRED).task.is_in_range(-9)


def test_a_config_is_frozen_and_a_changed_copy_is_validated():
    config = load_config([*REQUIRED, "advantage.lambda=0.5"])
    with pytest.raises(ValidationError, match="frozen"):
        config.run.steps = 3
    changed = config.with_changes({"run.steps": 3, "actor.loss": "sapo", "critic.parallel.tensor": 2})
    settings = ["advantage.lambda=0.5", "run.steps=3", "actor.loss=sapo", "critic.parallel.tensor=2"]
    assert changed == load_config([*REQUIRED, *settings])
    assert (config.run.steps, config.actor.dual_clip, changed.actor.dual_clip) == (300, 3, None)
    for changes, message in [
        ({"run.steps": 0}, "run.steps = 0"),
        ({"run.stepz": 1}, "run.stepz"),
        ({"rollout.samples_per_prompt": 1}, "needs several responses"),
    ]:
        with pytest.raises(UserError, match=message):
            config.with_changes(changes)


def test_what_is_left_to_the_hardware_can_be_read_only_once_it_is_resolved():
    config = load_config([*REQUIRED, "model.offload=false"])
    with pytest.raises(AssertionError, match="has not been resolved"):
        _ = config.model.dtype
    resolved = resolve(config, on_gpus=True, has_transformer_engine=True)
    model = resolved.model
    assert (model.dtype, model.transformer_engine, model.offload) == ("bfloat16", True, False)
    assert resolved.rollout.engine == "vllm"
    assert resolve(resolved, on_gpus=False) == resolved


@pytest.mark.parametrize(
    ("purpose", "data", "missing"),
    [
        ("train", "data.eval=e", "data.train"),
        ("train", "data.train=[]", "data.train"),
        ("check", "data.eval=[]", "data.train"),
        ("eval", "data.train=d", "data.eval"),
    ],
)
def test_a_command_requires_the_data_that_it_reads(purpose, data, missing):
    with pytest.raises(UserError, match=f"^{missing} is required$"):
        load_config(["model.path=m", data], purpose)


@pytest.mark.parametrize("purpose", ["eval", "check", "plan"])
def test_a_command_that_does_not_train_needs_no_training_data(purpose):
    assert load_config(["model.path=m", "data.eval=e"], purpose).data.train == []


def test_the_manual_gives_every_key_with_its_default():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    documented = {}
    for names, default in re.findall(r"^\| ((?:`\w+\.\w+`,? ?)+)\| (`.*?`|required) \|", manual, re.MULTILINE):
        documented |= dict.fromkeys(re.findall(r"`(.*?)`", names), default.strip("`"))
    assert sorted(documented) == sorted(KEYS)
    given = [f"{key}={default}" for key, default in documented.items() if default != "required"]
    assert flatten(load_config([*given, "model.path=m"], "plan")) == flatten(load_config(["model.path=m"], "plan"))


def test_a_config_error_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None\n"
    code += "from megatron_easyppo.commands.cli import main; main(['train', 'x.y=1'])"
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
