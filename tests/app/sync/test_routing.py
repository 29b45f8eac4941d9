from collections import Counter

from slackwater.app.sync.routing import RoutingKey, choose_replica
from slackwater.core.models import Device
from slackwater.core.requests import GenerateRequest
from slackwater.store.types import Worker

REQUEST = GenerateRequest(text="a")
SESSIONS = [RoutingKey.of("account", f"session {number}", REQUEST) for number in range(2000)]


def fleet(names, run=""):
    return [Worker(name + run, name, "m", "url", Device("cpu"), 30, slots=64) for name in names]


def homes(workers, routing_keys=SESSIONS, **loads):
    return [choose_replica(workers, Counter(loads), routing_key).name for routing_key in routing_keys]


def test_sessions_spread_evenly_and_only_a_new_or_lost_replicas_own_move():
    three, four = homes(fleet("abc")), homes(fleet("dcba"))
    assert all(400 < count < 600 for count in Counter(four).values())
    assert {now for before, now in zip(three, four, strict=True) if now != before} == {"d"}
    assert homes(fleet("abc", run="restarted")) == three


def test_one_value_in_two_accounts_is_two_sessions():
    assert len(set(homes(fleet("abc"), [RoutingKey.of(str(account), "same", REQUEST) for account in range(30)]))) == 3


def test_a_session_stays_through_some_load_and_spills_to_one_second_choice_past_it():
    workers = fleet("abc")
    assert homes(workers, a=16) == homes(workers)
    assert homes(workers, a=17) == homes(workers, a=64, b=60, c=60) == homes(fleet("bc"))
    assert set(homes(workers, a=70, b=65, c=80)) == {"b"}


def test_without_a_header_turns_of_one_chat_stay_together_until_load_differs():
    def turn(chat, length):
        lines = ["You are brief.", f"Question {chat}", "An answer", "Another question"][:length]
        messages = [{"role": role, "content": line} for role, line in zip(["system", "user"] * 2, lines, strict=False)]
        return RoutingKey.of("account", None, GenerateRequest(messages))

    first, second = ([turn(chat, length) for chat in range(30)] for length in (2, 4))
    assert homes(fleet("ab"), first) == homes(fleet("ab"), second, a=8, b=10)
    assert (set(homes(fleet("ab"), first)), set(homes(fleet("ab"), first, a=1))) == ({"a", "b"}, {"b"})
