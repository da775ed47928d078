import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNull;

import java.util.ArrayList;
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
import org.apache.activemq.command.ActiveMQQueue;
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
    private static final int SHORT_LIVED = 400;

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

    /** AMQ-7337. */
    @Test
    public void aWaitingReceiveWakesAndATimedOneReturnsThoughTheirPullsAreLost() throws Exception {
        Connection connection = connect("b", "jms.prefetchPolicy.all=0");
        List<Session> sessions = new ArrayList<>();
        for (int each = 0; each < 4; each++) {
            sessions.add(connection.createSession(true, Session.SESSION_TRANSACTED));
        }
        MessageConsumer waiting = sessions.get(0).createConsumer(queue);
        MessageConsumer timed = sessions.get(1).createConsumer(new ActiveMQQueue(name + ".empty"));
        MessageConsumer idle = sessions.get(2).createConsumer(queue);
        Future<Message> woken = inBackground(waiting::receive);
        Future<Message> timedOut = inBackground(() -> timed.receive(15_000));
        for (int each = 0; each < SHORT_LIVED; each++) {
            MessageConsumer brief = sessions.get(3).createConsumer(new ActiveMQQueue(name + ".brief"));
            assertNull(brief.receiveNoWait());
            brief.close();
        }
        NETWORK.killLeader("b");
        send(session("a"), queue, "first second");
        assertEquals("first", text(woken.get(Network.PATIENCE_MS, TimeUnit.MILLISECONDS)));
        sessions.get(0).commit();
        assertNull(timedOut.get(Network.PATIENCE_MS, TimeUnit.MILLISECONDS));
        // The consumer that was not waiting has taken nothing from the others.
        assertEquals("second", text(next(session("c").createConsumer(queue))));
        assertNull(idle.receiveNoWait());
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
}
