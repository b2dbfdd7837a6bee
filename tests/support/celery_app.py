"""A Celery app whose prefork children inherit one bulkhead. See engines.py."""

import json
import os

from celery import Celery

from aiobulkhead import Bulkhead, Quota
from aiobulkhead.redis import SharedLimit
from tests.support.worker_tasks import ask

url, limit, lease = json.loads(os.environ["CELERY_APP_SETTINGS"])
shared = SharedLimit.from_url(url, "x", quotas=[Quota(limit, per=1)], lease=lease)
llm = Bulkhead("llm", shared=shared, max_wait=None)

app = Celery(broker=url)
app.task(name="ask", ignore_result=True)(llm(ask))
