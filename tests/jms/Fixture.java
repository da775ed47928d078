import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertNotNull;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.FutureTask;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import javax.jms.Connection;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Session;
import javax.jms.TextMessage;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.After;
import org.junit.Rule;
import org.junit.function.ThrowingRunnable;
import org.junit.rules.Timeout;
import org.junit.runner.RunWith;
import org.junit.runners.Parameterized;

/** Each test runs against brokers, and again through their sidecars. */
@RunWith(Parameterized.class)
public abstract class Fixture {
    private static final AtomicInteger TESTS = new AtomicInteger();

    @Parameterized.Parameter public boolean hasSidecar;
    @Rule public final Timeout timeout = Timeout.seconds(120);

    /** No other test uses this name. */
    final String name = "test" + TESTS.incrementAndGet();
    final ActiveMQQueue queue = new ActiveMQQueue(name);
    final ActiveMQTopic topic = new ActiveMQTopic(name);
    /** What the exception listeners have heard. A test takes out what it expects. */
    final BlockingQueue<JMSException> heard = new LinkedBlockingQueue<>();
    private final List<Connection> connections = new ArrayList<>();

    @Parameterized.Parameters(name = "sidecar: {0}")
    public static Object[] ways() {
        return new Object[] {false, true};
    }

    abstract Network network();

    @After
    public void closeAll() throws JMSException {
        List<JMSException> unexpected = List.copyOf(heard);
        for (Connection connection : connections) {
            connection.close();
        }
        assertEquals(List.of(), unexpected);
    }

    String address(String broker) throws Exception {
        return hasSidecar ? network().sidecar(broker) : network().addresses(broker)[0];
    }

    String url(String broker, String options) throws Exception {
        return "tcp://" + address(broker) + (options.isEmpty() ? "" : "?" + options);
    }

    Connection connect(String broker, String options) throws Exception {
        Connection connection = new ActiveMQConnectionFactory(url(broker, options)).createConnection();
        connections.add(connection);
        connection.start();
        connection.setExceptionListener(heard::add);
        return connection;
    }

    Session session(String broker, int mode, String options) throws Exception {
        return connect(broker, options).createSession(mode == Session.SESSION_TRANSACTED, mode);
    }

    Session session(String broker) throws Exception {
        return session(broker, Session.AUTO_ACKNOWLEDGE, "");
    }

    /** One persistent text for each word. */
    static void send(Session session, Destination to, String words) throws JMSException {
        MessageProducer producer = session.createProducer(to);
        for (String word : words.split(" ")) {
            producer.send(session.createTextMessage(word));
        }
        producer.close();
    }

    static Message next(MessageConsumer consumer) throws JMSException {
        Message message = consumer.receive(Network.PATIENCE_MS);
        assertNotNull("no message came", message);
        return message;
    }

    /** Returns when the receive has sent its pull, and waits for the answer. */
    static <T> FutureTask<T> onceBlocked(Callable<T> receive) throws Exception {
        FutureTask<T> task = new FutureTask<>(receive);
        Thread thread = new Thread(task);
        thread.start();
        Network.await("a receive", () -> thread.getState() == Thread.State.WAITING || task.isDone());
        return task;
    }

    static String text(Message message) throws JMSException {
        return ((TextMessage) message).getText();
    }

    /** Receives these texts in order, and gives the last. A star marks one that is redelivered. */
    static Message expect(MessageConsumer consumer, String words) throws JMSException {
        Message message = null;
        for (String word : words.split(" ")) {
            message = next(consumer);
            assertEquals(word, text(message) + (message.getJMSRedelivered() ? "*" : ""));
        }
        return message;
    }

    static String numbers(int count) {
        return String.join(" ", java.util.stream.IntStream.range(0, count).mapToObj(Integer::toString).toList());
    }

    void awaitStored(String destination, long count) throws Exception {
        Network.await(count + " in " + destination, () -> network().stored(destination) == count);
    }

    static void refused(Class<? extends JMSException> kind, String cause, ThrowingRunnable action) {
        String message = assertThrows(kind, action).getMessage();
        assertTrue(message, message.contains(cause));
    }

    void hears(String cause) throws InterruptedException {
        String message = "" + heard.poll(Network.PATIENCE_MS, TimeUnit.MILLISECONDS);
        assertTrue(message, message.contains(cause));
    }
}
