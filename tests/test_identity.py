"""A run's identity changes when its result could, and only then. See test_data_identity.py for its data."""

import json
import shutil
import sys
import textwrap

import pytest

from foldwise.config.loading import load_config
from foldwise.config.plugins import imports_restored
from foldwise.core.errors import UsageError
from foldwise.store.describe import describe_config
from foldwise.store.identity import fingerprint_of
from foldwise.store.identity.changes import changes_to_weights
from foldwise.store.identity.code import file_meaning
from foldwise.store.identity.released_scripts import MEANINGS
from harness import ROOT, Project
from staged import folder as folder

IMPORTS = """
import collections, dataclasses, enum, functools, logging, pathlib, random, re, threading
import albumentations as A, numpy as np, pandas as pd, torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.preprocessing import StandardScaler
from torch import nn
from torchvision.transforms import v2
from cfg_toy import cfg
"""
# Each sets a key of its own to something that depends on {n}.
VALUES = {
    "smoothing": "cfg.x = nn.CrossEntropyLoss(label_smoothing=0.{n})",
    "pos_weight": "cfg.x = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([{n}.0]))",
    "random_apply": "cfg.x = v2.Compose([v2.RandomApply([v2.ColorJitter(0.1)], p=0.{n}), v2.ToDtype(torch.float32)])",
    "albumentations": "cfg.x = A.Compose([A.OneOf([A.Blur(p=0.{n}), A.HorizontalFlip()]), A.Normalize()])",
    "lambda_in_compose": "cfg.x = A.Compose([A.Lambda(image=lambda image, **_: image + {n})])",
    "own_transform": """
        class Shift(A.ImageOnlyTransform):
            def __init__(self, p=1.0):
                super().__init__(p=p)
            def apply(self, image, **_):
                return image + {n}
        cfg.x = A.Compose([Shift()])
    """,
    "closure": """
        def scaled(factor):
            return lambda x: x * factor
        cfg.x = scaled({n})
    """,
    "constant": "SCALE = {n}\ncfg.x = lambda x: x * SCALE",
    "helper_of_a_function": """
        @functools.cache
        def inner(x):
            return x + {n}
        def outer(x):
            return [inner(item) for item in x]
        cfg.x = outer
    """,
    "second_lambda_of_a_line": "_, cfg.x = lambda x: x, lambda x: x + {n}",
    "default": "N = {n}\ncfg.x = lambda x, by=N: x + by",
    "evaluated": "cfg.x = eval('lambda x: x + {n}')",
    "partial": "cfg.x = functools.partial(nn.functional.smooth_l1_loss, beta={n})",
    "method": "cfg.x = {{'a': {n}}}.get",
    "scaler": "cfg.x = StandardScaler().fit([[0.0], [{n}.0]])",
    "forest": "cfg.x = RandomForestRegressor(2, random_state=0).fit(np.arange(9)[:, None], np.arange(9) * {n})",
    "private_attribute": """
        class Focal(nn.Module):
            def __init__(self, gamma):
                super().__init__()
                self._gamma = gamma
        cfg.x = Focal({n})
    """,
    "base_class": """
        class Base:
            RATE = {n}
        class Derived(Base):
            pass
        cfg.x = Derived
    """,
    "slots": """
        class Slim:
            __slots__ = ["size"]
        cfg.x = Slim()
        cfg.x.size = {n}
    """,
    "record": """
        @dataclasses.dataclass
        class Head:
            names: set
            width: int = 0
        cfg.x = Head({{"a", "b", "c"}}, {n})
    """,
    "named_tuple": "cfg.x = collections.namedtuple('Size', 'h w')({n}, 3)",
    "enum": "cfg.x = enum.Enum('Mode', 'a b c')({n})",
    "table": "cfg.x = pd.DataFrame({{'a': np.arange(2000) * {n}, 'b': 'text'}})",
    "tensor": "cfg.x = torch.full([2000], {n}, dtype=torch.bfloat16)",
    "another_config": "import foldwise as fw\ncfg.x = fw.Config(dataset='d', model='m', epochs={n})",
    "namespace": "import types\ncfg.x = types.SimpleNamespace(dataset='d', model='m', epochs={n})",
    "vectorizer": "from sklearn.feature_extraction import text\ncfg.x = text.TfidfVectorizer().fit(['aa bb', 'cc{n}'])",
    "prompt": "cfg.x = '/think{n} and answer A/B'",
    "version_of_a_class": "from torchvision import transforms\ncfg.x = [transforms, v2][{n} - 1].RandomErasing",
    "pattern": "cfg.x = re.compile('a{n}')",
    "cycle": "cfg.x = [{n}]\ncfg.x.append(cfg.x)",
    "layer_with_drawn_weights": "cfg.x = nn.Sequential(nn.Linear(3, {n}), nn.ReLU())",
    "order_of_layers": "cfg.x = nn.Sequential(*[nn.ReLU(), nn.Tanh()][:: 1 if {n} == 1 else -1])",
    "generator": "cfg.x = np.random.default_rng({n})",
    "no_state_to_read": "STEP = {n}\ncfg.x = (number for number in range(0, 9, STEP))",
    "beside_a_lock": "cfg.x = [threading.Lock(), logging.getLogger('x'), random.Random(), {n}]",
    "hostile": """
        class Hostile:
            def __getattr__(self, name):
                raise KeyError(name)
            def __reduce_ex__(self, protocol):
                raise RuntimeError
            def __repr__(self):
                raise RuntimeError
        cfg.x = [Hostile(), {n}]
    """,
}
ROOT_IN_A_FUNCTION = (
    "ROOT = pathlib.Path(__file__).parent.parent\ncfg.root, cfg.path_of = ROOT, lambda name: ROOT / name"
)


def snippet(name, n, key="x"):
    return textwrap.dedent(VALUES[name]).format(n=n).replace("cfg.x", f"cfg.{key}") + "\n"


def identity(project, code="", *flags):
    project.write("configs/cfg_x.py", IMPORTS + textwrap.dedent(code))
    with imports_restored():
        cfg = load_config(["-C", "cfg_x", *flags], project.root)
        json.dumps(describe_config(cfg))
        return fingerprint_of(cfg)


def changes(before, after):
    return list(changes_to_weights(before, after, with_score=False))


@pytest.mark.filterwarnings("ignore:Using lambda")
@pytest.mark.parametrize("name", VALUES)
@pytest.mark.slow
def test_an_objects_state_counts_and_the_layout_of_its_code_does_not(folder, name):
    first = identity(folder, snippet(name, 1))
    assert changes(first, identity(folder, snippet(name, 2))) == ["x"]
    commented = "".join(f"{line}  # a comment\n\n" for line in snippet(name, 1).splitlines())
    assert identity(folder, "UNUSED = 5\n" + commented) == first


def test_a_config_has_one_identity_in_every_process_and_folder(project, tmp_path):
    code = IMPORTS + "".join(snippet(name, 1, key=f"x_{name}") for name in VALUES)
    project.write(
        "configs/cfg_x.py", code + "cfg.here = pathlib.Path(__file__).parent.parent / 'input'\n" + ROOT_IN_A_FUNCTION
    )
    project.write("input/a.npy", "a")
    script = """
        import foldwise as fw
        from foldwise.store.identity import checksum_of, fingerprint_of
        print(checksum_of(fingerprint_of(fw.load_config(["-C", "cfg_x"])), with_score=True))
    """
    project.write("show.py", script)
    elsewhere = Project(tmp_path / "elsewhere", project.python)
    shutil.copytree(project.root, elsewhere.root, dirs_exist_ok=True)
    jobs = [project.spawn("show.py"), elsewhere.spawn("show.py", cold=True, env={"PYTHONHASHSEED": 7})]
    here, there = (job.wait().stdout for job in jobs)
    assert here == there
    assert len(here) == 17


@pytest.mark.parametrize(
    "code",
    [
        "cfg.scale, cfg.num_workers = 2, {}\ncfg.train_aug = lambda x: x * cfg.scale",
        """
        class CFG:
            dataset, model, scale, num_workers = "ds_toy", "mdl_toy", 2, {}
            train_aug = functools.partial(lambda x: x * CFG.scale)
        cfg = CFG()
        """,
    ],
)
def test_a_function_counts_only_the_keys_that_it_reads(folder, code):
    assert identity(folder, code.format(1)) == identity(folder, code.format(2))


def test_comments_docstrings_and_formatting_do_not_count(folder):
    before = identity(folder)
    folder.edit("models/mdl_toy.py", "class Net(nn.Module):\n", 'class Net(nn.Module):\n    """Mine."""\n\n    # why\n')
    folder.edit("models/mdl_toy.py", "nn.Linear(8, 1)", "(nn.Linear(\n            0x8,\n            1,\n        ))")
    folder.edit("data/ds_toy.py", 'mode="train"', "mode='train'")
    folder.append("metrics.py", "# a comment")
    assert identity(folder) == before
    folder.edit("models/mdl_toy.py", "0x8", "8.0")
    assert changes(before, identity(folder)) == ["models/mdl_toy.py"]


def test_the_shipped_scripts_are_known_and_an_edit_to_them_counts(folder):
    for name, meanings in MEANINGS.items():
        assert file_meaning(ROOT / name) == meanings[-1], "put it in released_scripts.py"
    before = identity(folder)
    folder.append("utils.py", "EDITED = True")
    assert changes(before, identity(folder)) == ["utils.py"]


def test_what_a_config_imports_counts_by_value_unless_it_is_imported_for_its_effect(folder):
    folder.write("configs/pipelines.py", "def light(x): return x\n")
    folder.write("models/registered.py", "")
    folder.write("data/lazy.py", "")
    folder.write("src/layers.py", "")
    folder.write("src/features.py", "")
    code = """
        import pipelines, registered
        from src import features, layers
        cfg.features = features
        def late(x):
            import lazy
        cfg.train_aug, cfg.late = pipelines.light, late
    """
    before = identity(folder, code)
    folder.append("configs/pipelines.py", "def heavy(x): return 2 * x")
    assert identity(folder, code) == before
    folder.edit("configs/pipelines.py", "return x", "return -x")
    folder.append("models/registered.py", "EDITED = True")
    folder.append("data/lazy.py", "EDITED = True")
    for name in ("layers", "features"):
        folder.append(f"src/{name}.py", "EDITED = True")
    changed = changes(before, identity(folder, code))
    assert changed == ["data/lazy.py", "features", "models/registered.py", "src/layers.py", "train_aug"]


def test_code_on_sys_path_counts_wherever_it_lies_unless_it_is_installed(folder, tmp_path_factory, monkeypatch):
    folder.append("models/mdl_toy.py", "def unused():\n    import layers, installed")
    found = []
    for width in (1, 1, 2):
        place = tmp_path_factory.mktemp("code")
        (place / "layers.py").write_text(f"WIDTH = {width}")
        (place / "installed.py").write_text(f"VERSION = {len(found)}")
        (place / "installed-1.0.dist-info").mkdir()
        monkeypatch.setattr(sys, "path", [str(place), *sys.path])
        found.append(identity(folder))
    assert found[0] == found[1]
    assert changes(found[0], found[2]) == ["import layers"]


def test_predict_keys_decide_no_weights_also_when_they_are_declared_later(folder):
    undeclared = identity(folder, "cfg.tta = False")
    code = "cfg.tta, cfg.threshold, cfg.predict_keys = False, 0.5, ['tta', 'threshold']"
    declared = identity(folder, code, "--tta")
    assert changes(undeclared, declared) == []
    assert changes(declared, identity(folder, "cfg.tta = True")) == []
    assert changes(declared, identity(folder, "cfg.tta = False")) == ["tta"]
    for key, words in [("tat", "does not set"), ("lr", "option of the engine")]:
        with pytest.raises(UsageError, match=words):
            identity(folder, code, "--predict_keys", key)
