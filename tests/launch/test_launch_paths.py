"""What `~` and URLs mean in the flags that take a path."""

import os

import pytest

from launching import every_role

pytestmark = pytest.mark.release_only

HERE = ["--host-ip", "127.0.0.1"]
PATH_FLAGS = [
    "--job-file",
    "--log-file",
    "--hostfile",
    "--plugin",
    "--sync-dst-dir",
    "--sge-log-dir",
    "--files",
    "--archives",
    "--kube-worker-template",
    "--kube-server-template",
]


@pytest.fixture
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.mark.parametrize("flag", PATH_FLAGS)
def test_a_url_is_no_path(launcher, flag):
    result = launcher.run([flag, "s3://bucket/job", "-n", "1", "true"])
    assert result.returncode == 2
    assert "'s3://bucket/job' is a URL" in result.stderr


def test_a_tilde_is_the_home(launcher, home):
    (home / "key").write_text("swordfish")
    flags = ["--job-file=~/job", "--log-file=~/log", "--checkpoint_path=~/out"]
    script = "[ $NODE != worker0 ] || { ls ~/job; echo $KVSTORE_SECRET_FILE %checkpoint_path%; }"
    variables = {"HOME": str(home), "KVSTORE_SECRET_FILE": "~/key"}
    launcher.run([*flags, *every_role(script)], env=variables)
    assert (
        home / "log"
    ).read_text() == f"[worker 0] {home}/job\n[worker 0] {home}/key {home}/out\n"
    assert list(launcher.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (["--launcher=sge", "--sge-log-dir=~/file"], "-o HOME/file "),
        (["--launcher=sge", "--plugin=~/file"], "--plugin=HOME/file"),
        (["--launcher=yarn", "--yarn-url=http://127.0.0.1:1", "--files=~/file"], "HOME/file "),
        (["--hostfile=~/file"], " listed sh"),
    ],
)
def test_a_clusters_files_are_found_in_the_home(launcher, home, flags, shown):
    (home / "file").write_text("listed\n")
    (home / "kvstored").touch(0o755)
    variables = {"HOME": str(home), "PATH": f"{os.environ['PATH']}:{home}"}
    result = launcher.run(["--dry-run", *HERE, *flags, "-n", "1", "true"], env=variables)
    assert shown.replace("HOME", str(home)) in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--log-file=~nobody-at-all/log"], "the home of no known user"),
        (["--hdfs-tempdir=~/tmp"], "HDFS has no '~/tmp'"),
        (["--launcher=kubernetes", "--image=i", "--plugin=~/a.so"], "whose home is unknown"),
    ],
)
def test_a_home_that_cannot_be_known_is_refused(launcher, flags, message):
    result = launcher.run(["--dry-run", *flags, "-n", "1", "true"])
    assert result.returncode == 2
    assert message in result.stderr
