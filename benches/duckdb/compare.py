#!/usr/bin/env python3
"""Runs the same queries on ebbpool, stock DataFusion and DuckDB, and prints a table.

Each run is a process of its own, and its peak RSS is the kernel's figure. See README.md.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
TPCH = ",".join(f"q{number}" for number in range(1, 23))


def duckdb_worker(folder, limit, output):
    """Answers the queries on standard input as the examples do, with a line of JSON for each."""
    import duckdb

    settings = {"memory_limit": limit, "temp_directory": str(Path(output, "spill"))}
    session = duckdb.connect(config=settings)
    for table in Path(folder).glob("*.parquet"):
        session.read_parquet(str(table)).create_view(table.stem)
    for query in map(json.loads, sys.stdin):
        start, error = time.perf_counter(), None
        try:
            rows = session.execute(query["sql"]).fetchall()
            with open(Path(output, query["query"] + ".csv"), "w", newline="") as file:
                csv.writer(file).writerows([["header"], *rows])
        except duckdb.Error as failure:
            error = str(failure)
        seconds = time.perf_counter() - start
        print(json.dumps({"query": query["query"], "error": error, "seconds": seconds}))


def measure(command, queries=()):
    """The command's results by query, each with the peak RSS of the process in MiB."""
    pipe = subprocess.PIPE
    child = subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, text=True)
    child.stdin.write("".join(json.dumps(query) + "\n" for query in queries))
    child.stdin.close()
    results = [json.loads(line) for line in child.stdout]
    _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} has failed")
    return {result["query"]: {**result, "rss": usage.ru_maxrss >> 10} for result in results}


def duckdb(folder, limit, output, queries):
    return measure([sys.executable, __file__, "--worker", folder, limit, output], queries)


def same_rows(first, second):
    def same(a, b):
        try:
            return math.isclose(float(a), float(b), rel_tol=1e-9)
        except ValueError:
            return a == b

    first, second = (list(csv.reader(open(path, newline="")))[1:] for path in (first, second))
    shapes = [[len(row) for row in rows] for rows in (first, second)]
    cells = zip(sum(first, []), sum(second, []))
    return shapes[0] == shapes[1] and all(same(a, b) for a, b in cells)


def hard_queries(options, folder):
    """Each file of queries/ alone. DataFusion's rows are checked against DuckDB's."""
    engines = {f"ebbpool, {size}": ["--memory", size] for size in options.memory}
    engines["DataFusion, fair pool"] = ["--pool", "fair", "--budget", options.budget]
    table = {name: {} for name in [*engines, "DuckDB"]}
    for file in sorted((HERE / "queries").glob("*.sql")):
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            query = {"query": file.stem, "sql": file.read_text()}
            table["DuckDB"] |= duckdb(folder, options.budget, theirs, [query])
            answers = [Path(output, file.stem + ".csv") for output in (ours, theirs)]
            for name, limits in engines.items():
                sql = [options.examples / "sql", "--json", "--data", folder, "--output", ours]
                table[name] |= measure([*sql, *limits, file])
                result = table[name][file.stem]
                if not result["error"] and not same_rows(*answers):
                    result["error"] = "wrong rows"
    return table


def tpch(options, folder, example):
    """The 22 queries in one process. The example checks its rows against a run with no limit."""
    engines = {f"ebbpool, {size}": ["--memory", size] for size in options.memory}
    engines["DataFusion, fair pool"] = ["--pool", "fair", "--budget", options.budget]
    engines["DataFusion, no limit"] = ["--pool", "none"]
    table = {name: measure([*example, "--json", *limits]) for name, limits in engines.items()}
    with tempfile.TemporaryDirectory() as output:
        queries = measure([*example, "--print-sql"]).values()
        return table | {"DuckDB": duckdb(folder, options.budget, output, queries)}


def cell(result):
    if result["error"]:
        return "**wrong**" if result["error"].startswith("wrong") else "fails"
    attempts = result.get("attempts", 1)
    return f"{result['seconds']:.1f} s" + (f", {attempts} attempts" if attempts > 1 else "")


def print_table(table):
    def row(title, cells):
        print("|", " | ".join([title, *cells]), "|")

    columns = [list(results.values()) for results in table.values()]
    passed = [[result for result in column if not result["error"]] for column in columns]
    row("", table)
    row("---", ["--:"] * len(table))
    for results in zip(*columns):
        row(results[0]["query"], map(cell, results))
    row("Finished", [str(len(column)) for column in passed])
    row("Their time", [f"{sum(it['seconds'] for it in column):.1f} s" for column in passed])
    row("Largest RSS", [f"{max(it['rss'] for it in column)} MiB" for column in columns])


def main():
    if sys.argv[1:2] == ["--worker"]:
        return duckdb_worker(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["hard", "tpch"])
    parser.add_argument("--scale", default="1", help="TPC-H's scale factor")
    parser.add_argument("--memory", nargs="+", default=["320m"], help="ebbpool's process limits")
    parser.add_argument("--budget", default="192MiB", help="what the others may reserve")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "ebbpool-tpch"))
    parser.add_argument("--examples", type=Path, default=HERE.parents[1] / "target/release/examples")
    options = parser.parse_args()

    example = [options.examples / "tpch", "--data", options.data, "--scale", options.scale]
    example += ["--queries", TPCH]
    measure([*example, "--prepare"])
    folder = options.data / f"scale-{options.scale}"
    is_hard = options.suite == "hard"
    print_table(hard_queries(options, folder) if is_hard else tpch(options, folder, example))


if __name__ == "__main__":
    main()
