"""Gathers any workdirs into one self-contained HTML page, or into Markdown or LaTeX tables.

  piven report runs --out=report.html                # every workdir under runs/
  piven report runs/uci runs/mine --reference=qd --name=mine:METHOD=Ours --out=tables.tex
  piven report runs --out=notes.md

In a Markdown file of your own, only the text between `<!-- table: NAME -->` and `<!-- end -->` is
replaced. A new .md file shows every table with its NAME.
"""

from absl import flags

from piven_jax.launch.command import define_path, given, run_command


def _run(folders: list[str]) -> None:
    from piven_jax.experiments import report

    runs = report.run(
        folders, names=flags.FLAGS.name, **given("out", "reference", "overwrite", "paper")
    )
    print(f"Wrote {flags.FLAGS.out} from {len(runs)} workdir{'s' * (len(runs) > 1)}")


def main() -> None:
    """The binary."""
    define_path("out", "The file to write: .html, .md or .tex.", "report.html")
    flags.DEFINE_string("reference", None, "The method to take differences from, if not piven.")
    flags.DEFINE_multi_string("name", [], "A method's or dataset's display name, as OLD=NEW.")
    flags.DEFINE_bool("paper", False, "Give the figures of PIVEN's paper beside ours.")
    flags.DEFINE_bool("overwrite", False, "Replace a file that this command did not write.")
    run_command(__doc__, _run, required=["out"], positional=True)


if __name__ == "__main__":
    main()
