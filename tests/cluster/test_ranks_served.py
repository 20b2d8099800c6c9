"""`serve run` with two ranks."""

import psutil

from serve_app.demo import lessons
from tests.support.cluster import is_gone, serve_run
from tests.support.demo import slowly, text_of
from tests.support.ranks import followers_under
from tests.support.serving import eventually


def test_a_reply_outlives_a_rank_and_no_rank_outlives_the_server():
    with serve_run(model="easel-demo", tensor_parallel_size=2) as server:
        server.child.wait_until_healthy(server.url)
        assert server.http.get("/server_info").json()["ranks"] == 2
        (first,) = followers_under(server.child.process.pid)
        leader = psutil.Process(first.ppid())
        fields = {"seed": 1, "stream_options": {"include_usage": True}, "extra_body": slowly(30)}
        stream = server.chat("How do you write?", stream=True, **fields)
        opening = [next(stream), next(stream)]
        first.kill()
        chunks = [*opening, *stream]
        assert text_of(chunks) == lessons.STORY
        assert chunks[-1].timings["resumes"] == 1
        (second,) = followers_under(server.child.process.pid)
        eventually(lambda: is_gone(leader))
    eventually(lambda: is_gone(second))
