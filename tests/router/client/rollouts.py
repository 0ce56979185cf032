from tests.harness import user


async def fill(client, *groups, **settings):
    """A finished group for each list of rewards. Its rollouts differ in length, and every other one has two turns."""
    for number, rewards in enumerate(groups):
        group = await client.create_group(len(rewards), prompt_id=f"p{number}", **settings)
        for place, (session, reward) in enumerate(zip(group.sessions, rewards, strict=True)):
            messages = [user("Hello " * (1 + number + 3 * place))]
            reply = await session.chat(messages, max_tokens=5 + 9 * place)
            if place % 2:
                await session.chat([*messages, reply["choices"][0]["message"], user("Go on")], top_k=3)
            await session.finish(reward, metadata={"place": place})
