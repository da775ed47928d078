//! A destination as a JMS program names it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum JmsKind {
    #[default]
    Queue,
    Topic,
    TempQueue,
    TempTopic,
}

/// Its name may join several, with commas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct JmsDestination {
    pub kind: JmsKind,
    pub name: String,
}

impl JmsDestination {
    pub fn is_temporary(&self) -> bool {
        matches!(self.kind, JmsKind::TempQueue | JmsKind::TempTopic)
    }
}
