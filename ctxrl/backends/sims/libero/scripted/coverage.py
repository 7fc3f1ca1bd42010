"""Which goals the scripts can reach, judged from a task's BDDL file alone."""

from ctxrl.backends.sims.libero.bddl import Predicate, Problem

# By the last word of a category, so that LIBERO-PRO's recoloured objects count too.
HELD_BY_RIM = {"bowl", "mug"}
PINCHED = {"bottle", "butter", "cheese", "dressing", "juice", "ketchup", "milk", "pudding", "sauce", "soup"}
SURFACES = {"bowl", "cabinet", "plate", "shelf", "stove", "table"}
CONTAINERS = {"basket", "cabinet", "microwave", "tray"}
FITTING = {"cabinet": {"bowl", "butter"}, "microwave": {"mug"}}
# The start regions that these two scripts work from.
PLATE_START, MICROWAVE_START = "plate_region", "microwave_init_region"
OPERATED = {
    "open": {"cabinet", "microwave"},
    "close": {"cabinet", "microwave"},
    "turnon": {"stove"},
    "turnoff": {"stove"},
}


def owner(problem: Problem, name: str) -> str:
    """The object or fixture that a name stands for, or that a region lies on."""
    return problem.regions.get(name, name)


def noun(problem: Problem, name: str) -> str:
    return problem.categories[owner(problem, name)].replace("_", " ")


def kind(problem: Problem, name: str) -> str:
    return noun(problem, name).split()[-1]


def level(problem: Problem, drawer: str) -> str:
    """Top, middle or bottom."""
    return drawer.removeprefix(f"{owner(problem, drawer)}_").partition("_")[0]


def obstacle(problem: Problem) -> str | None:
    """The first goal that is beyond the scripts, in words."""
    for goal in problem.goal:
        reason = _placing(problem, goal) if goal[0] in ("on", "in") else _operating(problem, goal)
        if reason:
            return f"no script can {reason}"
    return None


def _enlarged(problem: Problem, name: str) -> bool:
    return noun(problem, name).startswith("bigger")


def _starts_in(problem: Problem, thing: str, region: str) -> bool:
    return any(fact[:2] == ("on", thing) and fact[2].endswith(region) for fact in problem.initial)


def _operating(problem: Problem, goal: Predicate) -> str | None:
    verb, name = goal[:2]
    if kind(problem, name) not in OPERATED.get(verb, ()):
        return f"satisfy {verb!r} for the {noun(problem, name)}"
    if verb == "open" and kind(problem, name) == "cabinet" and level(problem, name) == "bottom":
        return "open the bottom drawer"
    return None


def _placing(problem: Problem, goal: Predicate) -> str | None:
    relation, thing, target = goal
    what, where = kind(problem, thing), kind(problem, target)
    if (what, where) == ("plate", "table"):
        return None if _starts_in(problem, thing, PLATE_START) else "push the plate from where it starts"
    if what not in HELD_BY_RIM | PINCHED or (what in PINCHED and _enlarged(problem, thing)):
        return f"grasp the {noun(problem, thing)}"
    if where not in (SURFACES if relation == "on" else CONTAINERS):
        return f"put anything {relation} the {noun(problem, target)}"
    if where == "bowl" and _enlarged(problem, target):
        return f"work beside the {noun(problem, target)} without tipping it"
    if relation == "in" and where in FITTING and what not in FITTING[where]:
        return f"fit the {noun(problem, thing)} in the {noun(problem, target)}"
    if where == "microwave" and not _starts_in(problem, owner(problem, target), MICROWAVE_START):
        return "load the microwave where it stands"
    if where == "microwave" and noun(problem, thing) == "porcelain mug":
        return "load the porcelain mug, whose handle faces the microwave"
    opened = {owner(problem, fact[1]) for fact in problem.initial if fact[0] == "open"}
    if relation == "in" and where in FITTING and owner(problem, target) not in opened:
        return f"fill a {noun(problem, target)} that starts shut"
    return None
