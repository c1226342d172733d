"""Each gene's token, and its usual expression."""

import json
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

import foldwise as fw
from ds_parts.cells_h5ad import expression, matrix_and_genes, open_h5ad

CELLS_FOR_MEDIANS = 10_000


@dataclass
class Genes:
    tokens: dict[str, int]
    medians: dict[str, float]

    def special(self, name: str) -> list[int]:
        """A token such as <cls>, or nothing if the dictionary lacks it."""
        if name in self.tokens:
            return [self.tokens[name]]
        return []


def load_genes(cfg: fw.Config) -> Genes:
    """The run keeps a copy, to predict without the training data."""
    saved = cfg.assets_dir / "genes.json"
    if cfg.use_assets:
        return Genes(**json.loads(saved.read_text()))
    genes = training_genes(cfg)
    if cfg.rank == 0:
        cfg.assets_dir.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps(asdict(genes)))
    return genes


def training_genes(cfg: fw.Config) -> Genes:
    """From the dictionaries that the config names, else from its h5ad file."""
    if cfg.backbone and not cfg.token_dictionary:
        raise fw.UsageError("A pretrained backbone needs its token_dictionary.")
    if cfg.gene_medians and not cfg.normalize:
        raise fw.UsageError("gene_medians needs normalize.")
    if not cfg.h5ad:
        raise fw.UsageError("Set h5ad to the file that has the cells of train_df.")

    with open_h5ad(cfg.h5ad) as cells:
        matrix, names = matrix_and_genes(cells, cfg)
        if cfg.gene_medians:
            medians = read_dictionary(cfg.gene_medians)
        elif cfg.normalize:
            medians = nonzero_medians(matrix, names)
        else:
            medians = {}

    if cfg.token_dictionary:
        tokens = read_dictionary(cfg.token_dictionary)
        if not all(isinstance(token, int) and token >= 0 for token in tokens.values()):
            raise fw.UsageError(f"The tokens in {cfg.token_dictionary} must be whole numbers from 0.")
    else:
        tokens = {name: token for token, name in enumerate(["<pad>", *names.unique()])}
    return Genes(tokens, medians)


def nonzero_medians(matrix: Any, names: pd.Index) -> dict[str, float]:
    """Each gene's median among the cells that express it, from cells spread evenly over the file."""
    rows = np.unique(np.linspace(0, matrix.shape[0] - 1, CELLS_FOR_MEDIANS).round().astype(int))
    blocks = [sparse.csr_matrix(block) for block in expression(matrix, rows, normalize=True)]
    by_gene = sparse.vstack(blocks).tocsc()
    medians = {}
    for name, values in zip(names, np.split(by_gene.data, by_gene.indptr[1:-1]), strict=True):
        if len(values):
            medians[name] = float(np.median(values))
    return medians


def read_dictionary(path: str) -> dict[str, Any]:
    """Numbers by name, from JSON or from a pickle such as Geneformer's."""
    try:
        with Path(path).expanduser().open("rb") as file:
            content = json.load(file) if str(path).endswith(".json") else NumbersOnly(file).load()
    except Exception as error:  # a damaged pickle can raise anything
        raise fw.UsageError(f"Cannot read the dictionary {path}: {error}") from None
    has_entries = isinstance(content, dict) and len(content) > 0
    if not has_entries or not all(isinstance(number, int | float) for number in content.values()):
        raise fw.UsageError(f"{path} must hold a dictionary of genes and numbers.")
    return {str(name): number for name, number in content.items()}


class NumbersOnly(pickle.Unpickler):
    """A pickle can run any code that it names. This one may name only numpy's scalars, and gets stand-ins for them."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "dtype"):
            return NumberType
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "scalar":
            return lambda kind, raw: np.frombuffer(raw, kind.code).item()
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not run. Save it as JSON.")


class NumberType:
    """Stands in for a pickled numpy dtype."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order
