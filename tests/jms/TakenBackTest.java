import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.io.IOException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import javax.jms.Connection;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.Session;
import javax.jms.TransactionRolledBackException;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQMessageConsumer;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;
import org.apache.activemq.transport.failover.FailoverTransport;
import org.junit.ClassRule;
import org.junit.Test;

/** A home takes messages back that a client has had, or has still. */
public final class TakenBackTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);
    private static final String RETRIES = "jms.redeliveryPolicy.initialRedeliveryDelay=0"
            + "&jms.redeliveryPolicy.redeliveryDelay=0&jms.redeliveryPolicy.maximumRedeliveries=";

    @Override
    Network network() {
        return NETWORK;
    }

    /** Options that begin with "failover&" ask for that transport. */
    @Override
    String url(String broker, String options) throws Exception {
        String[] parts = options.split("&", 2);
        return "failover".equals(parts[0]) ? "failover:(tcp://" + address(broker) + ")?" + parts[1] : super.url(broker, options);
    }

    /** The client's filter swallows the copy that answers its pull, and it does not pull again. */
    @Test
    public void aReceiveGoesOnWaitingAfterItsClientHasDroppedADuplicate() throws Exception {
        ActiveMQConnectionFactory losesAnAck = new ActiveMQConnectionFactory(url("a", "failover&jms.prefetchPolicy.all=0")) {
            @Override
            protected Transport createTransport() throws JMSException {
                return new TransportFilter(super.createTransport()) {
                    private boolean hasLostOne;

                    @Override
                    public void oneway(Object command) throws IOException {
                        if (hasLostOne || !(command instanceof MessageAck)) {
                            super.oneway(command);
                        }
                        hasLostOne |= command instanceof MessageAck;
                    }
                };
            }
        };
        Connection connection = losesAnAck.createConnection();
        try {
            connection.start();
            MessageConsumer consumer = connection.createSession(false, Session.AUTO_ACKNOWLEDGE).createConsumer(queue);
            Session producer = session("c");
            send(producer, queue, "first");
            expect(consumer, "first");
            FutureTask<Message> second = onceBlocked(consumer::receive);
            ((ActiveMQConnection) connection).getTransport().narrow(FailoverTransport.class).handleTransportFailure(new IOException());
            awaitStored("queue:" + name, 0);
            send(producer, queue, "second");
            assertEquals("second", text(second.get(Network.PATIENCE_MS, TimeUnit.MILLISECONDS)));
            // No broker can tell that its program had finished with it.
            awaitStored("queue:dlq." + name, 1);
        } finally {
            connection.close();
        }
    }

    /** A consumer of its own queue, whose client has been sent one message. */
    private final class Holder {
        final ActiveMQQueue from;
        final Session session;
        final MessageConsumer consumer;

        Holder(String suffix, int mode, String options) throws Exception {
            from = new ActiveMQQueue(name + suffix);
            session = session("d", mode, options);
            consumer = session.createConsumer(from);
            send(session("c"), from, "old");
            Network.await("a dispatch", () -> ((ActiveMQMessageConsumer) consumer).getMessageSize() == 1);
        }

        /** Gives the first text that it commits. It cannot commit the old one. */
        String work() throws JMSException {
            while (true) {
                String text = text(next(consumer));
                try {
                    session.commit();
                    return text;
                } catch (TransactionRolledBackException cause) {
                    assertEquals("" + cause, "old", text);
                }
            }
        }
    }

    @Test
    public void aConsumerGoesOnAfterAnAdministratorHasTakenItsMessage() throws Exception {
        Holder plain = new Holder(".plain", Session.CLIENT_ACKNOWLEDGE, "jms.prefetchPolicy.all=1");
        Holder transacted = new Holder(".transacted", Session.SESSION_TRANSACTED, RETRIES + 1);
        Message removed = expect(plain.consumer, "old");
        String from = "queue:" + name + ".plain";
        assertTrue(NETWORK.spanmq("queue", "browse", from, "-o", "json").contains("\"protocol\":\"OpenWire\""));
        NETWORK.spanmq("queue", "remove", from, "--id", removed.getJMSMessageID());
        NETWORK.spanmq("queue", "move", "queue:" + name + ".transacted", "--selector", "TRUE", "--to", "queue:" + name);
        removed.acknowledge();
        Session other = session("c");
        send(other, plain.from, "new");
        expect(plain.consumer, "new").acknowledge();
        expect(other.createConsumer(queue), "old");

        // The client redelivers from its own memory, until its policy gives up.
        for (String word : new String[] {"old", "old*"}) {
            expect(transacted.consumer, word);
            refused(TransactionRolledBackException.class, "STALE_TOKEN", transacted.session::commit);
        }
        send(other, transacted.from, "new");
        assertEquals("new", transacted.work());
        awaitStored("queue:" + name + ".>", 0);
        assertEquals(0, NETWORK.stored("queue:dlq." + name + ".>"));
    }

    @Test
    public void aReceiveFindsNothingInAPausedQueueAndWaitsForItsResumption() throws Exception {
        send(session("c"), queue, "waiting");
        NETWORK.spanmq("queue", "pause", "queue:" + name);
        MessageConsumer consumer = session("a", Session.AUTO_ACKNOWLEDGE, "jms.prefetchPolicy.all=0").createConsumer(queue);
        assertNull(consumer.receiveNoWait());
        FutureTask<Message> received = onceBlocked(consumer::receive);
        NETWORK.spanmq("queue", "resume", "queue:" + name);
        assertEquals("waiting", text(received.get(Network.PATIENCE_MS, TimeUnit.MILLISECONDS)));
    }

    /** One outage serves four clients, since it takes some seconds. */
    @Test
    public void whatAHomeHasTakenBackBlocksNobodyAndMakesNoDeadLetter() throws Exception {
        Holder batching = new Holder(".batching", Session.SESSION_TRANSACTED, RETRIES + 1);
        Holder stubborn = new Holder(".stubborn", Session.SESSION_TRANSACTED, RETRIES + -1);
        Holder reconnecting = new Holder(".reconnecting", Session.SESSION_TRANSACTED, "failover&" + RETRIES + -1);
        Holder filtering = new Holder(".filtering", Session.AUTO_ACKNOWLEDGE, "failover&jms.prefetchPolicy.all=10");
        NETWORK.whileFrozen("d", hasSidecar, () -> {
            NETWORK.killLeader("b");
            Session other = session("c");
            for (Holder holder : new Holder[] {batching, stubborn, reconnecting}) {
                MessageConsumer consumer = other.createConsumer(holder.from);
                expect(consumer, "old*");
                consumer.close();
                send(other, holder.from, "new");
            }
            MessageConsumer looking = session("c", Session.CLIENT_ACKNOWLEDGE, "").createConsumer(filtering.from);
            expect(looking, "old*");
            looking.close();
            expect(filtering.consumer, "old");
            return null;
        });

        // The client gives up on both of these, though only the old one has failed.
        for (String words : new String[] {"old new", "old* new*"}) {
            expect(batching.consumer, words);
            refused(TransactionRolledBackException.class, "STALE_TOKEN", batching.session::commit);
        }
        assertEquals(1, NETWORK.stored("queue:" + name + ".batching"));

        assertEquals("new", reconnecting.work());

        assertThrows(JMSException.class, stubborn::work);
        hears("no longer this consumer's");
        Network.await("the end", () -> heard.removeIf(it -> it.getCause() instanceof IOException));

        awaitStored("queue:" + name + ".filtering", 0);
        assertEquals(0, NETWORK.stored("queue:dlq." + name + ".>"));
    }
}
