"""A toy competition whose tables are Windows-1252, which 0.1.0 read without being told."""

from contextlib import contextmanager


def write_windows_tables(project):
    """Returns the flags that name them."""
    rows = "".join(f"café{k},{k / 10},0,1,1,{k % 3}.5,{k % 2}\n" for k in range(8))
    tables = {
        "train_df": "id,a,b,c,w,y,fold\n" + rows,
        "test_df": "id,a,b,c,w\nnaïve,.1,0,0,1\nseñor,.2,0,0,1\n",
        "sample_submission": "id,y\nseñor,0\nnaïve,0\n",
    }
    flags = []
    for key, text in tables.items():
        (project / f"{key}.csv").write_text(text, encoding="cp1252")
        flags += [f"--{key}", f"{key}.csv"]
    return flags


@contextmanager
def as_if_read_by_the_release(project):
    """What is trained in this block reads such tables, and afterwards none of its files names their encoding."""
    line = 'cfg.table_encoding = "cp1252"'
    project.append("configs/cfg_toy.py", line)
    yield
    for config in project.root.rglob("cfg_toy*.py"):
        config.write_text(config.read_text().replace(line, ""))
    for saved in project.root.rglob("config_seed*.json"):
        lines = saved.read_text().splitlines(keepends=True)
        saved.write_text("".join(line for line in lines if '"table_encoding"' not in line))
