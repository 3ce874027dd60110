import copy
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from torch import nn

import kvstore
import kvstore.torch
from counting import below
from kvstore.spark import TorchEstimator, TorchModel

HERE = Path(__file__).parent


def test_it_matches_one_process_on_the_joined_batch(spark):
    x = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
    y = x @ np.float32([1, -2, 3])
    rows = spark.sparkContext.parallelize(
        [(Vectors.dense(a), float(b)) for a, b in zip(x, y, strict=True)], 2
    )
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    alone = copy.deepcopy(module)
    estimator = TorchEstimator(module=module, optimizer="Adam", optimizerOptions={"lr": 0.05})
    model = estimator.setParams(epochs=10, batchSize=8).fit(rows.toDF(["features", "label"]))

    torch.testing.assert_close(module.state_dict(), alone.state_dict())
    optimizer, losses = torch.optim.Adam(alone.parameters(), lr=0.05), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(alone(torch.tensor(x))[:, 0], torch.tensor(y))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    torch.testing.assert_close(model.getModule().state_dict(), alone.state_dict())
    assert model.getOrDefault("losses") == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("sparse", [False, True])
def test_classes_from_mixed_vectors_in_uneven_partitions(spark, sparse):
    def example(i):
        vector = Vectors.sparse(50, {i % 3 * 7: 1.0})
        return Vectors.dense(vector.toArray()) if i % 2 else vector, i % 3

    groups = [[example(i) for i in range(size)] for size in (30, 0, 7)]
    df = spark.sparkContext.parallelize(groups, 3).flatMap(list).toDF(["the.features", "kind"])
    estimator = TorchEstimator(
        module=nn.Linear(50, 3),
        featuresCol="the.features",
        labelCol="kind",
        loss="cross_entropy",
        optimizer="NAdam" if sparse else "SGD",
        optimizerOptions={"lr": 0.3},
        epochs=3,
        batchSize=4,
        sparseInput=sparse,
    )
    rows = estimator.fit(df).transform(df).collect()
    assert len(rows) == 37
    assert all(np.argmax(row.prediction.toArray()) == row.kind for row in rows)


def test_a_pipeline_is_saved_and_loaded_before_and_after_its_fit(spark, tmp_path):
    class Line(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def forward(self, x):
            return self.layer(x)[:, 0]

    df = spark.createDataFrame(
        [(x / 8, 2 * x / 8 + 3) for x in range(-8, 8)], "x double, label double"
    )
    estimator = TorchEstimator(
        module=Line(),
        loss=lambda output, label: (output - label).square().mean(),
        optimizerOptions={"lr": 0.3},
        epochs=30,
        batchSize=4,
        numWorkers=2,
        numServers=1,
    )
    assembler = VectorAssembler(inputCols=["x"], outputCol="features")
    Pipeline(stages=[assembler, estimator]).save(str(tmp_path / "unfitted"))
    Pipeline.load(str(tmp_path / "unfitted")).fit(df).save(str(tmp_path / "fitted"))

    assert not below(os.getpid(), "kvstore._cluster_node")
    rows = PipelineModel.load(str(tmp_path / "fitted")).transform(df).collect()
    assert [row.prediction for row in rows] == pytest.approx([row.label for row in rows], abs=1e-3)


def test_a_model_of_format_1_loads(spark, tmp_path):
    folder = shutil.copytree(HERE / "fixtures" / "model-v1", tmp_path / "model")
    df = spark.createDataFrame([([1.0, 1.0],), ([0.0, 2.0],)], "x array<double>")
    assert [row.y for row in TorchModel.load(str(folder)).transform(df).collect()] == [4, -1]

    with pytest.raises(kvstore.Error, match=r"TorchModel of format 1, and not a \S+TorchEstimator"):
        TorchEstimator.load(str(folder))
    (metadata,) = (folder / "metadata").glob("part-*")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"kvstorePieces": 2}))
    with pytest.raises(kvstore.Error, match="has 1 of its 2 pieces"):
        TorchModel.load(str(folder))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"epoch": 3}, "there is no parameter 'epoch'. Use one of batchSize"),
        ({"module": None}, "Set it to a torch.nn.Module"),
        ({"module": kvstore.torch.Embedding(4)}, "the module has tables"),
        ({"loss": "mse"}, "loss is 'mse'. Give a name in torch.nn.functional"),
        ({"epochs": 0}, "epochs is 0"),
        ({"labelCol": "y"}, "labelCol is 'y'. Set it to one of features, label, text"),
        ({"labelCol": "text"}, "holds string"),
        ({"featuresCol": "holes"}, "the column 'holes' has a null"),
        ({"loss": "cross_entropy"}, "the column 'label' has fractions"),
    ],
)
def test_a_mistake_is_named(spark, params, message):
    df = spark.range(0, 2, 1, 1).selectExpr(
        "id as features", "0.5d as label", "'a' as text", "nullif(id, 1) as holes"
    )
    with pytest.raises(kvstore.Error, match=re.escape(message)):
        TorchEstimator(**{"module": nn.Linear(1, 1)} | params).fit(df)


def test_no_rows_is_an_error(spark):
    df = spark.range(0, 2, 1, 1).selectExpr("id as features", "id as label").where("label < 0")
    with pytest.raises(kvstore.Error, match="has no rows"):
        TorchEstimator(module=nn.Linear(1, 1)).fit(df)


def test_the_manuals_code(spark, capsys):
    page = (HERE.parents[2] / "docs/guides/spark.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {"spark": spark})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
