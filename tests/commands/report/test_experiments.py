"""Seeds are compared at steps that they all have, and their curves stay readable."""

import pytest
from support.curves import after, climbing, noisy
from support.reports import made_up_run

from megatron_easyppo.commands.report.curves import Panel, draw_curves
from megatron_easyppo.commands.report.experiments import common_name, experiments
from megatron_easyppo.commands.report.figures import new_axes
from megatron_easyppo.commands.report.runs import read_runs


@pytest.mark.parametrize(
    ("names", "name"),
    [
        ("kl0.01_0 kl0.01_1", "kl0.01"),
        ("kl_1_1 kl_1_2", "kl_1"),
        ("easy_seed9 easy_seed10", "easy"),
        ("lr1e-5-seed-1 lr1e-5-seed-2", "lr1e-5"),
        ("seed=1,lr=0.1 seed=2,lr=0.1", "lr=0.1"),
        ("ppo1 ppo2", "ppo"),
        ("sweep/grpo/0 sweep/grpo/1", "sweep/grpo"),
    ],
)
def test_an_experiment_is_named_by_whole_words(names, name):
    assert common_name(names.split()) == name


def drawn(folder, metric, **options):
    draw_curves(axes := new_axes(), Panel("", metric, "", **options), experiments(read_runs([folder])))
    return axes


def test_an_experiment_does_not_recover_when_its_collapsed_seed_stops(tmp_path):
    made_up_run(tmp_path / "kl0.01_0", noisy(100, lambda _: 0.8, 0))
    saving = {"run.seed": 1, "run.save_every": 3, "run.save_rollouts": True, "critic.inspect_every": 1}
    made_up_run(tmp_path / "kl0.01_1", noisy(60, lambda step: 0.8 * (step < 40), 0), **saving)
    (experiment,) = experiments(read_runs([tmp_path]))
    assert (experiment.name, experiment.common_step) == ("kl0.01", 60)
    assert experiment.final_figure("reward/mean") == "0.4 (0 to 0.8)"
    mean, survivor, cross = drawn(tmp_path, "reward/mean").lines
    assert mean.get_xydata()[-1].tolist() == [60, 0.4] and survivor.get_xydata()[-1].tolist() == [100, 0.8]
    assert (cross.get_marker(), cross.get_xydata().tolist()) == ("x", [[60, 0]])


def test_with_a_decaying_learning_rate_another_length_is_another_experiment(tmp_path):
    for seed, steps in enumerate((20, 30)):
        made_up_run(tmp_path / f"run{seed}", climbing(steps), **{"run.seed": seed, "actor.lr_schedule": "cosine"})
    assert len(experiments(read_runs([tmp_path]))) == 2


def test_the_last_steps_never_show_a_figure_from_earlier_ones(tmp_path):
    rows = climbing(40)
    rows[19]["eval/aime/reward"] = 0.5
    for row in rows[30:]:
        del row["reward/finished_mean"]
    (experiment,) = experiments(read_runs([made_up_run(tmp_path, rows)]))
    assert experiment.final_figure("reward/finished_mean") == "none"
    assert experiment.final_figure("eval/aime/reward") == "0.5, in step 20"


def test_a_long_run_is_drawn_with_few_points_that_keep_its_spikes(tmp_path):
    rows = climbing(3000, truncation=lambda share, _: abs(share) / 100, critic_gradient=after(1, lambda *_: 1))
    rows[1234]["critic/grad_norm"] = 77
    made_up_run(tmp_path, rows)
    (line,) = drawn(tmp_path, "critic/grad_norm", shows_spikes=True).lines
    assert len(line.get_ydata()) == 200 and max(line.get_ydata()) == 77
    labels = [label.get_text() for label in drawn(tmp_path, "response/truncated_fraction").get_yticklabels()]
    assert len(set(labels)) == len(labels) > 2 and "0.1%" in labels
