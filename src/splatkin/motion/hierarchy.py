"""Traverse a joint hierarchy, given as `parents`: each joint's parent, which is an earlier joint, or -1 for a root."""

# The proximal, hinge and distal joints of a limb, by SMPL-X's names.
LEG = ("hip", "knee", "ankle")
ARM = ("shoulder", "elbow", "wrist")


def get_chain(parents: list[int], joint: int) -> list[int]:
    """Return the joints from the root down to `joint`."""
    chain = [joint]
    while parents[chain[-1]] >= 0:
        chain.append(parents[chain[-1]])
    return chain[::-1]


def list_common_ancestors(parents: list[int], first_joint: int, second_joint: int) -> list[int]:
    """Return the joints that are in the chains of both joints, from the root down."""
    second_chain = set(get_chain(parents, second_joint))
    return [joint for joint in get_chain(parents, first_joint) if joint in second_chain]


def list_children(parents: list[int], joint: int) -> list[int]:
    return [child for child, parent in enumerate(parents) if parent == joint]


def list_descendants(parents: list[int], joint: int) -> list[int]:
    """Return the joints below `joint`, parents first."""
    subtree = {joint}
    for candidate in range(joint + 1, len(parents)):
        if parents[candidate] in subtree:
            subtree.add(candidate)
    return sorted(subtree - {joint})
