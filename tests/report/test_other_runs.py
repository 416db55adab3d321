"""The page of a supervised run, and what the page says of the judge's savings."""

import pytest
from playwright.async_api import expect

from judgeloop_common.v1 import judge_pb2 as pb
from tests.support.fakes import FakeLearner
from tests.support.pages import chart, chromium, live_page
from tests.trainer.conftest import rig as rig
from tests.trainer.test_supervised import supervised_recipe, train

pytestmark = pytest.mark.browser


async def test_a_supervised_run_shows_its_loss_and_nothing_of_a_judge(tmp_path, tiny_model):
    folder = await train(supervised_recipe(tmp_path, tiny_model, val_every=2), FakeLearner())
    async with live_page(folder) as url, chromium() as browser:
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        await page.goto(url)
        for title in ("Loss", "long", "short"):
            await expect(chart(page, title)).to_be_visible()
        await expect(page.locator(".tile", has_text="Validation loss")).to_contain_text("1.00 → 0.17")
        await expect(page.get_by_text("Judge cost")).to_have_count(0)
        await page.get_by_role("link", name="Samples").click()
        await page.locator("details.row summary").first.click()
        await expect(page.locator("article.sample").first).to_contain_text("Answer")
        await expect(page.locator(".badge", has_text="no verdict yet")).to_have_count(0)
    assert not errors


async def test_each_saving_is_shown_beside_the_cost(rig):
    async def verdict(*_):
        usage = pb.Usage(calls=1, cost=1, flex_saving=0.5, cache_saving=0.25)
        return pb.Verdict(status=pb.VERDICT_STATUS_SCORED, score=1, usage=usage)

    rig.judge.before["verdict"] = verdict
    await rig.train("train.steps=2", "data.val=null")
    async with live_page(rig.run_dir) as url, chromium() as browser:
        page = await browser.new_page()
        await page.goto(url)
        tile = page.locator(".tile", has_text="Judge cost")
        await expect(tile).to_contain_text("16flex saved 8, prompt cache saved 4")
        await expect(chart(page, "Saved on the judge")).to_contain_text("flex tier")
