//! Errors as a JMS program meets them.

use spanmq_api::{Error, Reason};

#[derive(Clone, Debug)]
pub struct Exception {
    /// Clients that have `jakarta.jms` convert it.
    class: &'static str,
    pub message: String,
}

impl Exception {
    pub fn rolled_back(self) -> Self {
        Self { class: "javax.jms.TransactionRolledBackException", ..self }
    }

    pub fn of_client_id(self) -> Self {
        Self { class: "javax.jms.InvalidClientIDException", ..self }
    }

    pub fn throwable(&self) -> (&str, &str) {
        (self.class, &self.message)
    }
}

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        let class = match error.reason() {
            Reason::InvalidName | Reason::InvalidPattern | Reason::NotFound => {
                "javax.jms.InvalidDestinationException"
            }
            Reason::InvalidSelector => "javax.jms.InvalidSelectorException",
            Reason::Unauthenticated | Reason::PermissionDenied => "javax.jms.JMSSecurityException",
            Reason::DestinationFull | Reason::DiskFull | Reason::LimitReached => {
                "javax.jms.ResourceAllocationException"
            }
            _ => "javax.jms.JMSException",
        };
        Self { class, message: format!("{}: {error}", error.reason().as_str()) }
    }
}
