"""Run `forecomb run m4-study`, and copy its table and figure to the docs."""

import shutil

from m4_study_shared import IMAGE_DIRECTORY, create_parser, publish_table

import forecomb
from forecomb.report.sweep import tabulate_sweep

if __name__ == "__main__":
    arguments = create_parser(__doc__).parse_args()
    run = forecomb.run("m4-study", data_dir=arguments.data_dir, jobs=arguments.jobs)
    publish_table("study", tabulate_sweep(run.sweep))
    shutil.copyfile(run.folder / "figures" / "sweep.png", IMAGE_DIRECTORY / "m4-study.png")
    print(run.conclusion)
