"""Lists of suites and shifts, and task-list files, on the real tabletop."""

import codecs

import pytest

from vla_rl.commands.conform import ConformSettings
from vla_rl.commands.eval import EvalSettings
from vla_rl.config.settings import load_settings, load_suites
from vla_rl.contracts import InputError
from vla_rl.training.settings import TrainSettings
from vla_rl_sims.tabletop import TabletopConfig

ENCODINGS = {"utf-8": b"", "utf-8-sig": b"", "utf-16-le": codecs.BOM_UTF16_LE, "utf-16-be": codecs.BOM_UTF16_BE}


def name(suite, index):
    return TabletopConfig(suite=suite).spec().tasks[index].name


def chosen(*arguments):
    sims = load_suites(EvalSettings, arguments)[1]
    return [(sim.suite, sim.shift, [task.index for task in sim.spec().tasks]) for sim in sims]


def test_an_index_holds_for_every_suite_and_a_name_for_its_own():
    tasks = f"sim.tasks=[0,{name('pick_place', 4)},reach/2]"
    assert chosen("sim.suite=[reach, pick_place]", "sim.shift=[null,vision]", tasks) == [
        ("reach", None, [0, 2]),
        ("reach", "vision", [0, 2]),
        ("pick_place", None, [0, 4]),
        ("pick_place", "vision", [0, 4]),
    ]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_from_windows_work_in_a_folder_with_spaces_and_accents(tmp_path, encoding):
    folder = tmp_path / "mes expériences [2]"
    folder.mkdir()

    def write(file, *lines):
        (folder / file).write_bytes(ENCODINGS[encoding] + "\r\n".join(lines).encode(encoding))
        return folder / file

    tasks = write("tâches.TXT", "3", "# à refaire", "", f"  {name('pick_place', 1)} ", "pick_place/5")
    recipe = write("recette.yaml", "seed: 7", "sim:", "  shift: [null, layout]", f"  tasks: '{tasks}'", "")
    assert chosen(f"recipe={recipe}") == [("pick_place", shift, [1, 3, 5]) for shift in (None, "layout")]
    settings = load_settings(TrainSettings, [f"recipe={recipe}", "sim.shift=null", f"sim.tasks={tasks}"])
    assert settings.seed == 7 and settings.sim.tasks == [3, name("pick_place", 1), "pick_place/5"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sim.suites=[reach,stack]", "Did you mean 'sim.suite'?"),
        ("sim.suite=[reach,stak]", "Did you mean 'stack'?"),
        ("sim.shift=[null,vison]", "Did you mean 'vision'?"),
        ("sim=libero sim.protocol=standrad", "Did you mean 'standard'?"),
        ("sim.suite=[reach,pick_place] sim.tasks=put_the_red_cube_on_the_yelow_mat", "mean 'put_the_red_cube_on_the_y"),
        ("sim.suite=[reach,stack] sim.tasks=[reach/0,stak/0]", "Did you mean 'stack'?"),
        ("sim.suite=[reach,stack] sim.tasks=reach/0", "names no task of stack"),
        ("sim.suite=[pick_place,reach] sim.tasks=5", "Unknown reach task '5'"),
        ("sim.suite=[reach,reach]", "lists reach twice"),
        ("sim.shift=[null,None]", "lists null twice"),
        ("sim.suite=[]", "a list of at least one"),
        ("sim.suite=[reach,", "not a valid list"),
        ("sim.suite=[reach,[stack]]", "sim.suite is a list"),
        ("sim=robosuite sim.shift=[null,vision]", "Unknown key 'sim.shift'"),
        ("sim.tasks=absent.txt", "Cannot read absent.txt"),
        ("sim.tasks=empty.txt", "lists no task"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_choice(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("# none yet\n")
    with pytest.raises(InputError) as refusal:
        chosen(*arguments.split())
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (ConformSettings, "sim.suite=[reach,stack]", "only `vla-rl train` and `eval` take several"),
        (TrainSettings, "sim.shift=[null,vision]", "only `vla-rl eval` takes several"),
        (TrainSettings, "sim.suite=[reach,reach]", "lists reach twice"),
        (TrainSettings, "sim=tabletop_warp sim.suite=[reach,stack]", "cannot share its workers"),
    ],
)
def test_a_list_is_refused_where_it_cannot_be_played(command, arguments, message):
    with pytest.raises(InputError, match=message):
        load_settings(command, arguments.split())
