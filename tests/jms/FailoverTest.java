import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;
import static org.junit.Assume.assumeFalse;

import java.io.IOException;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import javax.jms.Connection;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.TransactionRolledBackException;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.transaction.Synchronization;
import org.apache.activemq.transport.failover.FailoverTransport;
import org.junit.ClassRule;
import org.junit.Test;

/** The leader of the hub is killed under clients that are connected to the hub. */
public final class FailoverTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(3);

    @Override
    Network network() {
        return NETWORK;
    }

    /** More than it takes to flush a pull from the failover transport's cache. */
    private static final int OTHERS = Integer.getInteger("others", 400);
    private static final int QUEUES = 20;
    private static final long TIMEOUT_MS = 30L * OTHERS;

    /** Behind a sidecar the client has no failover transport, and must notice nothing. */
    @Override
    String url(String broker, String options) throws Exception {
        if (hasSidecar || !broker.equals("b")) {
            return super.url(broker, options);
        }
        return "failover:(tcp://" + String.join(",tcp://", NETWORK.addresses("b")) + ")?maxReconnectDelay=200&" + options;
    }

    private static <T> Future<T> inBackground(Callable<T> job) {
        FutureTask<T> task = new FutureTask<>(job);
        new Thread(task).start();
        return task;
    }

    /** A connection with prefetch 0, on which two receives wait while many other consumers pull. */
    private final class Crowded {
        final Queue awaited;
        final Session session;
        final MessageConsumer idle;
        final Future<Message> woken;
        final Future<Long> timedOutAfterMs;

        Crowded(String prefix, boolean othersClose) throws Exception {
            Session feeder = session("a", Session.SESSION_TRANSACTED, "");
            for (int each = 0; each < OTHERS; each++) {
                send(feeder, new ActiveMQQueue(prefix + ".other" + each % QUEUES), "job");
            }
            feeder.commit();
            Connection connection = connect("b", "jms.prefetchPolicy.all=0");
            Callable<Session> open = () -> connection.createSession(true, Session.SESSION_TRANSACTED);
            awaited = new ActiveMQQueue(prefix);
            session = open.call();
            idle = open.call().createConsumer(awaited);
            MessageConsumer waiting = session.createConsumer(awaited);
            MessageConsumer timed = open.call().createConsumer(new ActiveMQQueue(prefix + ".empty"));
            woken = onceBlocked(waiting::receive);
            timedOutAfterMs = onceBlocked(() -> {
                long began = System.currentTimeMillis();
                assertNull(timed.receive(TIMEOUT_MS));
                return System.currentTimeMillis() - began;
            });
            Session others = open.call();
            for (int each = 0; each < OTHERS; each++) {
                MessageConsumer other = others.createConsumer(new ActiveMQQueue(prefix + ".other" + each % QUEUES));
                next(other);
                try {
                    others.commit();
                } catch (TransactionRolledBackException cause) {
                    // A busy machine has had an election of its own.
                }
                if (othersClose) {
                    other.close();
                }
            }
        }

        void assertBothReturn() throws Exception {
            send(session("a"), awaited, "first second");
            assertEquals("first", text(woken.get(Network.PATIENCE_MS, TimeUnit.MILLISECONDS)));
            session.commit();
            long waitedMs = timedOutAfterMs.get(TIMEOUT_MS + Network.PATIENCE_MS, TimeUnit.MILLISECONDS);
            assertTrue("it gave up after " + waitedMs + " ms", waitedMs >= TIMEOUT_MS - 100);
            // The consumer that was not waiting has taken nothing from the others.
            assertEquals("second", text(next(session("c").createConsumer(awaited))));
            assertNull(idle.receiveNoWait());
        }
    }

    /** AMQ-7337. */
    @Test
    public void aWaitingReceiveWakesAndATimedOneReturnsThoughTheirPullsAreLost() throws Exception {
        List<Crowded> connections = List.of(new Crowded(name + ".closed", true), new Crowded(name + ".open", false));
        NETWORK.killLeader("b");
        for (Crowded connection : connections) {
            connection.assertBothReturn();
        }
    }

    @Test
    public void sendsAndTransactionsAcrossAKilledLeaderGiveOneCopyInOrder() throws Exception {
        int count = 300;
        Queue out = new ActiveMQQueue(name + ".out");
        Session producer = session("b");
        Session worker = session("b", Session.SESSION_TRANSACTED, "jms.redeliveryPolicy.maximumRedeliveries=-1");
        MessageConsumer consumer = worker.createConsumer(queue);
        MessageConsumer results = session("c").createConsumer(out);
        Future<?> sending = inBackground(() -> {
            send(producer, queue, numbers(count));
            return null;
        });
        Future<?> working = inBackground(() -> {
            for (String word = ""; !word.equals("end");) {
                word = text(next(consumer));
                try {
                    send(worker, out, word);
                    worker.commit();
                } catch (JMSException cause) {
                    assertFalse("" + cause, hasSidecar);
                    worker.rollback();
                    word = "";
                }
            }
            return null;
        });
        for (int number = 0; number < count; number++) {
            assertEquals("" + number, text(next(results)));
            if (number == 20) {
                NETWORK.killLeader("b");
            }
        }
        sending.get();
        send(producer, queue, "end");
        assertEquals("end", text(next(results)));
        working.get();
        assertEquals(0, NETWORK.stored("queue:dlq." + name));
    }

    /** The client replays a transaction's sends on its next connection, but not its acknowledgements. */
    @Test
    public void aCommitThatHasLostItsAcknowledgementIsRolledBack() throws Exception {
        assumeFalse(hasSidecar);
        Queue jobs = new ActiveMQQueue(name), results = new ActiveMQQueue(name + ".results");
        send(session("a"), jobs, "job");
        ActiveMQConnection connection = (ActiveMQConnection) connect("b", "");
        ActiveMQSession worker = (ActiveMQSession) connection.createSession(true, Session.SESSION_TRANSACTED);
        MessageConsumer consumer = worker.createConsumer(jobs);
        next(consumer);
        send(worker, results, "result");
        // This runs once the consumer has sent its acknowledgement.
        worker.getTransactionContext().addSynchronization(new Synchronization() {
            @Override
            public void beforeEnd() throws InterruptedException {
                FailoverTransport transport = connection.getTransport().narrow(FailoverTransport.class);
                transport.handleTransportFailure(new IOException("cut"));
                // As when the client notices the cut just after it has checked this.
                worker.getTransactionContext().setRollbackOnly(false);
            }
        });
        assertThrows(TransactionRolledBackException.class, worker::commit);
        assertEquals(0, NETWORK.stored("queue:" + name + ".results"));

        expect(consumer, "job*");
        send(worker, results, "result");
        worker.commit();
        assertEquals(1, NETWORK.stored("queue:" + name + ".results"));
    }
}
