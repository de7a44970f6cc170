"""The runner's own cost, beside plain cwltool.

Plain cwltool needs a driver for a GPU step, so it gets the same steps with no GPU request. That
spares it a call of nvidia-smi for each.
"""

from statistics import median

from harness import GPU, OURS, PLAIN, scatter, scratch, show, timed

REQUEST = {"cwltool:CUDARequirement": GPU}
SIMULATED = [*OURS, "--simulate", "dgx-a100"]


def one_step():
    ours, plain = scatter("gpu", [0], ["true"], REQUEST), scatter("cpu", [0], ["true"])
    pairs = [(timed(*SIMULATED, *ours).seconds, timed(*PLAIN, *plain).seconds) for _ in range(15)]
    mine, theirs = map(median, zip(*pairs, strict=True))
    show("one step, start to exit", f"{mine:.2f} s against {theirs:.2f} s: {mine / theirs:.2f}")


def scatters():
    plain = timed(*PLAIN, "--parallel", *scatter("cpu", range(1500), ["true"]))
    small, large = (
        timed(*SIMULATED, "--parallel", *scatter("gpu", range(count), ["true"], REQUEST))
        for count in (1500, 15000)
    )
    mine, theirs = small.cpu_seconds, plain.cpu_seconds
    show("1,500 steps, CPU time", f"{mine:.1f} s against {theirs:.1f} s: {mine / theirs:.2f}")
    show(
        "15,000 steps, CPU time",
        f"{large.cpu_seconds:.1f} s: {large.cpu_seconds / mine:.1f} times that",
    )
    show("15,000 steps, peak memory", f"{large.peak_mb:.0f} MB")


if __name__ == "__main__":
    with scratch():
        one_step()
        scatters()
