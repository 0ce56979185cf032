import re

from tests.harness import assistant, user

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def headings(text):
    return re.findall(r"^( *Turn .*?) - ", text, re.MULTILINE)


async def test_it_shows_the_state_the_settings_and_every_part_of_a_turn(router, fake, command):
    session = await router.session(temperature=0.7, metadata={"task": "sums"})
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds up"}}]
    fake.replies += [CALL, "It is 1"]
    history = [user("Hi"), assistant("Hello", reasoning_content="Be kind"), user("Add")]
    history.append(await session.chat(history, tools=tools))
    call = history[-1]["tool_calls"][0]["id"]
    await session.chat([*history, {"role": "tool", "tool_call_id": call, "content": "one"}], tools=tools, top_k=5)
    await session.finish(reward=0.5, components={"style": 1})
    last = (await session.inspect())["turns"][1]

    text = (await command(router, "show", session.id[:12])).text
    assert session.id not in text
    for expected in (
        f"Session {session.id[:12]}: finished, reward 0.5",
        "2 turns, 1 sample",
        "settings | evaluation=false temperature=0.7",
        'components | {"style": 1.0}',
        'metadata | {"task": "sums"}',
        "sampling | temperature=0.7 top_p=1.0 top_k=-1 tools | add user | Hi reasoning | Be kind assistant | Hello",
        f'call | [{call}] add({{"a": 1}})',
        f"Turn 1, after 0 - {last['prompt_tokens']} prompt tokens ({last['context_tokens']} new), "
        f"{last['completion_tokens']} sampled, stop",
        f"top_k=5 tool | [{call}] one reply | It is 1",
    ):
        assert expected in " ".join(text.split())
    assert "Adds up" in (await command(router, "show", session.id, "--full")).text


async def test_side_branches_are_indented_and_a_chain_is_not(router, session, command):
    history = [user("Go")]
    for step in range(3):
        reply = await session.chat(history)
        if step:
            await session.chat(history)
        history += [reply, user("On")]
    await session.chat([user("Other")])
    assert headings((await command(router, "show", session.id)).text) == [
        "Turn 0",
        "    Turn 2, after 0, branch: repeated",
        "Turn 1, after 0",
        "    Turn 3, after 1",
        "Turn 4, after 1, branch: repeated",
        "Turn 5, branch: new_conversation",
    ]
    assert headings((await command(router, "show", session.id, "--turn", 3)).text) == ["Turn 3, after 1"]
    assert "no turn 6" in (await command(router, "show", session.id, "--turn", 6)).refusal


async def test_long_text_is_cut_in_the_middle_unless_it_is_asked_for(router, session, command):
    words = " ".join(f"w{n}" for n in range(300))
    await session.chat([user(words)])
    text = (await command(router, "show", session.id)).text
    assert [word in text for word in ("w0 ", "w150", "w299")] == [True, False, True]
    assert f"{len(words) - 400} characters are left out" in text
    assert words in (await command(router, "show", session.id, "--full")).text


async def test_model_text_can_neither_steer_the_terminal_nor_pass_for_a_turn(router, fake, session, command):
    hostile = "a\x1b[31m\r\x07\x9b\u202e\u2028 [bold]é你\nTurn 9, after 0 - x"
    fake.replies.append(hostile)
    await session.chat([user("Go")])
    await session.finish(error=hostile, metadata={hostile: hostile})
    text = (await command(router, "show", session.id, "--full")).text
    assert text.replace("\n", "").isprintable()
    assert r"reply      | a\x1b[31m\r\x07\x9b\u202e\u2028 [bold]é你" in text
    assert headings(text) == ["Turn 0"]
