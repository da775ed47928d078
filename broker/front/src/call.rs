//! The unary calls of the API, as values.

use bytes::Bytes;
use prost::{DecodeError, Message};
use spanmq_api::{framing::Framed, v1};

/// Gives another macro the list of unary calls, by their gRPC service.
#[macro_export]
macro_rules! with_unary_calls {
    ($then:ident) => {
        $then! {
            broker {
                Publish publish(PublishRequest) -> PublishResponse;
                Receive receive(ReceiveRequest) -> ReceiveResponse;
                Ack ack(AckRequest) -> AckResponse;
                Nack nack(NackRequest) -> NackResponse;
                Extend extend(ExtendRequest) -> ExtendResponse;
                Commit commit(CommitRequest) -> CommitResponse;
            }
            admin {
                Stats stats(StatsRequest) -> StatsResponse;
                Topology topology(TopologyRequest) -> TopologyResponse;
                Trace trace(TraceRequest) -> TraceResponse;
                Diagnose diagnose(DiagnoseRequest) -> DiagnoseResponse;
                ListClients list_clients(ListClientsRequest) -> ListClientsResponse;
                QuitClient quit_client(QuitClientRequest) -> QuitClientResponse;
                ListQueues list_queues(ListQueuesRequest) -> ListQueuesResponse;
                BrowseQueue browse_queue(BrowseQueueRequest) -> BrowseQueueResponse;
                PurgeQueue purge_queue(PurgeQueueRequest) -> PurgeQueueResponse;
                RedriveQueue redrive_queue(RedriveQueueRequest) -> RedriveQueueResponse;
                RemoveMessages remove_messages(RemoveMessagesRequest) -> RemoveMessagesResponse;
                MoveMessages move_messages(MoveMessagesRequest) -> MoveMessagesResponse;
                ReleaseMessages release_messages(ReleaseMessagesRequest) -> ReleaseMessagesResponse;
                PauseQueue pause_queue(PauseQueueRequest) -> PauseQueueResponse;
                ResumeQueue resume_queue(ResumeQueueRequest) -> ResumeQueueResponse;
                DeleteQueue delete_queue(DeleteQueueRequest) -> DeleteQueueResponse;
                RewindSubscription rewind_subscription(RewindSubscriptionRequest) -> RewindSubscriptionResponse;
                ForgetBroker forget_broker(ForgetBrokerRequest) -> ForgetBrokerResponse;
                BackUp back_up(BackUpRequest) -> BackUpResponse;
                Restore restore(RestoreRequest) -> RestoreResponse;
                InviteSite invite_site(InviteSiteRequest) -> InviteSiteResponse;
            }
        }
    };
}

pub type Decoder = fn(Bytes) -> Result<Call, DecodeError>;

macro_rules! enums {
    ($($service:ident { $($name:ident $method:ident($request:ident) -> $response:ident;)* })*) => {
        /// The request of a unary call.
        #[derive(Clone)]
        pub enum Call {
            $($($name(v1::$request),)*)*
        }

        /// The response to the [`Call`] of the same name.
        pub enum Reply {
            $($($name(v1::$response),)*)*
        }

        impl Call {
            /// What reads the request of the gRPC method with this name, if that is one of these.
            pub(crate) fn decoder(method: &str) -> Option<Decoder> {
                match method {
                    $($(stringify!($name) => Some(|it| v1::$request::decode(it).map(Self::$name)),)*)*
                    _ => None,
                }
            }
        }

        impl Reply {
            pub(crate) fn framed(self) -> Framed {
                match self {
                    $($(Self::$name(response) => Framed::new(&response),)*)*
                }
            }
        }
    };
}

with_unary_calls!(enums);

impl Call {
    /// Whether a second one could have a second effect, such as taking messages that the first
    /// was not meant for.
    pub fn is_unsafe_to_repeat(&self) -> bool {
        matches!(
            self,
            Self::Publish(_)
                | Self::PurgeQueue(_)
                | Self::RedriveQueue(_)
                | Self::RemoveMessages(_)
                | Self::MoveMessages(_)
                | Self::ReleaseMessages(_)
                | Self::PauseQueue(_)
                | Self::ResumeQueue(_)
                | Self::DeleteQueue(_)
                | Self::InviteSite(_)
        )
    }
}
