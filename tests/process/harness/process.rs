//! Running the `spanmq` command.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStderr, ChildStdout, Command},
};

use super::in_time;

pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_spanmq"));
    command.env_remove("SPANMQ_SERVER").kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts `spanmq` with these space-separated arguments, and `SPANMQ_SERVER` set.
pub fn spanmq(server: &str, arguments: &str) -> Process {
    let mut command = command();
    let mut child =
        command.env("SPANMQ_SERVER", server).args(arguments.split(' ')).spawn().unwrap();
    let stdout = child.stdout.take().map(BufReader::new);
    let stderr = BufReader::new(child.stderr.take().unwrap());
    Process { child, stdout, stderr }
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

pub struct Process {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    stderr: BufReader<ChildStderr>,
}

#[derive(Debug)]
pub struct Exit {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    /// Waits until `sub` has subscribed.
    pub async fn ready(mut self) -> Self {
        let mut line = String::new();
        in_time("`ready`", self.stderr.read_line(&mut line)).await.unwrap();
        assert_eq!(line, "ready\n");
        self
    }

    pub async fn write(&mut self, input: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_ref()).await.unwrap();
    }

    pub async fn line(&mut self) -> String {
        let mut line = String::new();
        in_time("a line", self.stdout.as_mut().unwrap().read_line(&mut line)).await.unwrap();
        line.strip_suffix('\n').expect("stdout ended").to_owned()
    }

    /// Reads stderr up to a line with `text` in it, and gives what it has read.
    pub async fn logs(&mut self, text: &str) -> String {
        let mut log = String::new();
        while !log.contains(text) {
            let read = in_time(text, self.stderr.read_line(&mut log)).await.unwrap();
            assert!(read > 0, "stderr ended without {text:?}: {log}");
        }
        log
    }

    pub fn close_stdout(&mut self) {
        self.stdout = None;
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub fn terminate(&self) {
        signal(self.pid(), Signal::TERM);
    }

    /// Gives it all of its input, and waits for it to end.
    pub async fn given(mut self, input: impl AsRef<[u8]>) -> Exit {
        let mut stdin = self.child.stdin.take().unwrap();
        // It may rightly end before it has read everything.
        let feed = async move { _ = stdin.write_all(input.as_ref()).await };
        tokio::join!(feed, self.exit()).1
    }

    /// Waits for it to end, with stdin left open.
    pub async fn exit(mut self) -> Exit {
        let _stdin = self.child.stdin.take();
        let (mut stdout, mut stderr) = (String::new(), String::new());
        let read_stdout = async {
            let Some(pipe) = &mut self.stdout else { return Ok(0) };
            pipe.read_to_string(&mut stdout).await
        };
        let read_stderr = self.stderr.read_to_string(&mut stderr);
        let all = async { tokio::try_join!(self.child.wait(), read_stdout, read_stderr) };
        let (status, ..) = in_time("the command to end", all).await.unwrap();
        Exit { code: status.code(), stdout, stderr }
    }
}

impl Exit {
    /// The stdout of a command that must have succeeded.
    #[track_caller]
    pub fn text(self) -> String {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json_lines(self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let [only] = self.json_lines().try_into().expect("one line");
        only
    }

    #[track_caller]
    pub fn assert_failed(&self, code: i32, saying: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(saying), "{self:?}");
    }
}
