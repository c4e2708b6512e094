"""A scan works on a spare copy of a table, and no tool can tell."""

import copy

from hypothesis import given
from hypothesis import strategies as st

from verl_plugins.sandbox import State
from verl_plugins.sandbox.scans import SpareTables
from verl_plugins.sandbox.state import private_copy

ACTIONS = ("scan", "write in a scan", "write", "put", "delete", "commit", "roll back")


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from(ACTIONS), st.sampled_from("abcde")), max_size=30))
def test_two_episodes_that_share_spares_each_behave_as_a_private_dict(actions):
    database, own = {"t": {key: {"log": []} for key in "abc"}}, {"t": {key: {"log": ["own"]} for key in "cd"}}
    before, spares = copy.deepcopy(database), SpareTables(database, private_copy)
    states = [State(own, database, spares=spares) for _ in range(2)]
    plain, saved = ([copy.deepcopy(database["t"] | own["t"]) for _ in states] for _ in range(2))
    for number, (who, action, key) in enumerate(actions):
        if action == "commit":
            states[who].commit()
            saved[who] = copy.deepcopy(plain[who])
        elif action == "roll back":
            states[who].roll_back()
            plain[who] = copy.deepcopy(saved[who])
        elif action == "scan":
            assert dict(states[who]["t"].items()) == plain[who]
        for table in (states[who]["t"], plain[who]):
            if action == "put":
                table[key] = {"log": [number]}
            elif action == "write in a scan" and key in table:
                dict(table.items())[key]["log"].append(number)
            elif action == "write" and key in table:
                table[key]["log"].append(number)
            elif action == "delete" and key in table:
                del table[key]
    assert [dict(each["t"].items()) for each in states] == plain and database == before
