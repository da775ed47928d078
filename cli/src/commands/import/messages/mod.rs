//! `spanmq import messages`.

mod census;
mod errors;
mod journal;
mod session;
mod tally;

use std::{env, path::PathBuf, time::Duration};

use spanmq_client::{Client, internal::max_body_bytes};
use spanmq_openwire::activemq::{self, ConnectError, Login, queue_here};
use tokio::time::{Instant, sleep};

use self::{
    errors::Broken,
    journal::Journal,
    session::{Ending, Session},
    tally::Tally,
};
use super::files;
use crate::{
    connect::{Connection, DEFAULT_TIMEOUT},
    failure::Failure,
    output::note,
    signals::StopSignals,
};

/// ActiveMQ notices within this time that an import's machine has gone.
const WAIT_FOR_PREDECESSOR: Duration = Duration::from_secs(70);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const LOGIN_KEYS: [&str; 2] = ["activemq.username", "activemq.password"];

#[derive(clap::Args)]
pub struct Args {
    /// The ActiveMQ broker
    #[arg(value_name = "tcp://HOST:PORT")]
    url: String,
    /// Go on moving messages as they come, until a signal
    #[arg(long)]
    follow: bool,
    /// Move only this queue; may be repeated. Needed if ActiveMQ's advisories are off
    #[arg(long = "queue", value_name = "NAME")]
    queues: Vec<String>,
    /// A properties file with activemq.username and activemq.password. Without it, the variables
    /// ACTIVEMQ_USER and ACTIVEMQ_PASSWORD are used
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,
    #[command(flatten)]
    connection: Connection,
}

struct Import<'a> {
    args: &'a Args,
    address: &'a str,
    login: Login,
    client: Client,
}

pub async fn run(args: Args) -> Result<(), Failure> {
    let (address, login) = (address(&args.url)?, login(&args)?);
    for name in &args.queues {
        queue_here(name).map_err(|why| Failure::usage(format!("--queue {name}: {why}")))?;
    }
    let client = args.connection.client("import", DEFAULT_TIMEOUT).await?;
    let import = Import { args: &args, address, login, client };
    let (mut tally, mut stop) = (Tally::default(), StopSignals::listen()?);
    let (mut has_connected, mut last_cause) = (false, String::new());
    let ending = loop {
        let opened = tokio::select! {
            opened = import.open(&mut tally) => opened,
            () = stop.requested() => break Ok(Ending::Stopped),
        };
        let ended = match opened {
            Ok(session) => {
                (has_connected, last_cause) = (true, String::new());
                session.run(&mut stop).await
            }
            Err(broken) => Err(broken),
        };
        match ended.map_err(|broken| (broken.may_pass(), broken.describe(address))) {
            Ok(ending) => break Ok(ending),
            Err((_, cause)) if !has_connected => return Err(Failure::Failed(cause)),
            Err((true, cause)) if args.follow => {
                if cause != last_cause {
                    note(format_args!("spanmq: {cause}; trying again"));
                }
                last_cause = cause;
                sleep(RETRY_AFTER).await;
            }
            Err((_, cause)) => break Err(cause),
        }
    };
    if matches!(ending, Ok(Ending::Drained)) {
        args.queues.iter().for_each(|name| tally.name_if_empty(name));
    }
    tally.print(args.connection.output).await?;
    match ending {
        Err(cause) => Err(Failure::failed(format!("{cause}; run this again to go on"))),
        Ok(Ending::Stopped) if !args.follow => {
            Err(Failure::failed("stopped before the end; run this again to go on"))
        }
        Ok(_) if tally.is_complete() => Ok(()),
        Ok(_) => Err(Failure::failed("some messages are still at ActiveMQ")),
    }
}

impl Import<'_> {
    async fn open<'a>(&self, tally: &'a mut Tally) -> Result<Session<'a>, Broken> {
        let max_body_bytes = max_body_bytes(&self.client).await?;
        let mut source = self.connect(max_body_bytes).await?;
        if self.args.queues.is_empty() {
            let hidden =
                |why| format!("it does not list its queues, so name them with --queue: {why}");
            source.watch_queues().await?.map_err(|why| Broken::Refused(hidden(why)))?;
        }
        // Only now is it certain that no earlier import from this broker still writes to it.
        let journal = Journal::open(self.client.clone(), source.url()).await?;
        let mut session = Session::new(source, journal, tally, max_body_bytes, self.args.follow);
        self.args.queues.iter().for_each(|name| session.add_queue(name.clone()));
        Ok(session)
    }

    async fn connect(&self, max_body_bytes: usize) -> Result<activemq::Connection, Broken> {
        let (deadline, mut tries) = (Instant::now() + WAIT_FOR_PREDECESSOR, 0);
        loop {
            match activemq::Connection::open(self.address, &self.login, max_body_bytes).await {
                Ok(connection) => return Ok(connection),
                Err(ConnectError::Failed(error)) => return Err(error.into()),
                Err(ConnectError::InUse) if Instant::now() > deadline => {
                    return Err(Broken::Refused("another import is connected to it".into()));
                }
                Err(ConnectError::InUse) => tries += 1,
            }
            if tries == 2 {
                note("spanmq: waiting for another import to leave ActiveMQ");
            }
            sleep(RETRY_AFTER).await;
        }
    }
}

/// `HOST:PORT`. A URL that is refused is not shown, as it may have a password.
fn address(url: &str) -> Result<&str, Failure> {
    let address = url.strip_prefix("tcp://").or(url.strip_prefix("nio://")).unwrap_or(url);
    let address = address.trim_end_matches('/');
    let problem = if address.contains(['@', '?']) {
        "with no password or options; see --credentials"
    } else if address.contains("://") {
        "since TLS and other transports are not supported"
    } else if address.rsplit_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_err()) {
        "such as tcp://localhost:61616"
    } else {
        return Ok(address);
    };
    Err(Failure::usage(format!("name ActiveMQ as tcp://HOST:PORT, {problem}")))
}

fn login(args: &Args) -> Result<Login, Failure> {
    let Some(path) = &args.credentials else {
        let [user, password] =
            ["ACTIVEMQ_USER", "ACTIVEMQ_PASSWORD"].map(|name| env::var(name).unwrap_or_default());
        return Ok(Login { user, password });
    };
    let mut properties = files::properties(path).map_err(Failure::Usage)?;
    let [user, password] = LOGIN_KEYS.map(|key| {
        let missing = || Failure::usage(format!("{} has no {key}", path.display()));
        properties.remove(key).ok_or_else(missing)
    });
    Ok(Login { user: user?, password: password? })
}
