import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertThrows;
import static org.junit.Assert.assertTrue;

import java.net.Socket;
import java.net.URI;
import java.util.Map;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.InvalidDestinationException;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageProducer;
import javax.jms.Queue;
import javax.jms.ResourceAllocationException;
import javax.jms.Session;
import javax.jms.XAConnection;
import javax.transaction.xa.XAException;
import javax.transaction.xa.XAResource;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.ActiveMQXAConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.apache.activemq.command.XATransactionId;
import org.junit.ClassRule;
import org.junit.Test;

/** What spanmq lacks or has no room for is refused by name, and the connection goes on. */
public final class RefusalsTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    @Test
    public void aMissingFeatureIsNamed() throws Exception {
        Session session = session("a");
        Message repeating = session.createMessage();
        repeating.setStringProperty("AMQ_SCHEDULED_CRON", "0 * * * *");
        MessageProducer producer = session.createProducer(queue);
        refused(JMSException.class, "repeating schedules", () -> producer.send(repeating));
        Message blob = ((ActiveMQSession) session).createBlobMessage(URI.create("file:/none").toURL());
        refused(JMSException.class, "blob messages", () -> producer.send(blob));
        refused(JMSException.class, "advisory topics", () -> session.createConsumer(new ActiveMQTopic("ActiveMQ.Advisory.Connection")));
        refused(JMSException.class, "wildcards", () -> session.createBrowser(new ActiveMQQueue("a.*")).getEnumeration());
        refused(InvalidDestinationException.class, "the limit is 255", () -> session.createProducer(new ActiveMQQueue("q".repeat(300))));
        send(session, queue, "fine");
        expect(session.createConsumer(queue), "fine");
    }

    @Test
    public void xaIsRefused() throws Exception {
        XAConnection connection = new ActiveMQXAConnectionFactory(url("a", "")).createXAConnection();
        XATransactionId id = new XATransactionId();
        id.setGlobalTransactionId(new byte[] {1});
        id.setBranchQualifier(new byte[] {2});
        XAResource resource = connection.createXASession().getXAResource();
        resource.start(id, XAResource.TMNOFLAGS);
        String message = assertThrows(XAException.class, () -> resource.end(id, XAResource.TMSUCCESS)).getMessage();
        assertTrue(message, message.contains("no XA transactions"));
        connection.close();
    }

    @Test
    public void aSendThatIsRefusedSaysWhyAlsoIfNobodyWaitsForIt() throws Exception {
        Session session = session("a");
        Queue small = new ActiveMQQueue("small." + name);
        refused(ResourceAllocationException.class, "maxBytes", () -> send(session, small, "x".repeat(5_000)));
        refused(JMSException.class, "maxBodyBytes", () -> send(session, queue, "x".repeat(3_200_000)));
        session.createProducer(small).send(session.createTextMessage("x".repeat(5_000)), DeliveryMode.NON_PERSISTENT, 4, 0);
        hears("maxBytes");
        send(session, queue, "fine");
        expect(session.createConsumer(queue), "fine");
    }

    @Test
    public void aBlockedProducerIsKeptAliveAndGoesOn() throws Exception {
        Queue blocking = new ActiveMQQueue("blocking." + name);
        Session session = session("a", Session.AUTO_ACKNOWLEDGE, "wireFormat.maxInactivityDuration=1500&wireFormat.maxInactivityDurationInitalDelay=1500");
        String words = "x".repeat(3_000) + " " + "y".repeat(3_000);
        FutureTask<Void> sending = new FutureTask<>(() -> {
            send(session, blocking, words);
            return null;
        });
        new Thread(sending).start();
        assertThrows(java.util.concurrent.TimeoutException.class, () -> sending.get(4, TimeUnit.SECONDS));
        expect(session("c").createConsumer(blocking), words);
        sending.get();
    }

    @Test
    public void aBodyThatInflatesPastTheLimitEndsOnlyItsConnection() throws Exception {
        Session other = session("a");
        Connection bomber = new ActiveMQConnectionFactory(url("a", "jms.useCompression=true")).createConnection();
        Session session = bomber.createSession(false, Session.AUTO_ACKNOWLEDGE);
        assertThrows(JMSException.class, () -> send(session, queue, "0".repeat(110_000_000)));
        assertTrue(NETWORK.log(hasSidecar ? "a" : "dev").contains("inflates past"));
        send(other, queue, "fine");
        expect(other.createConsumer(queue), "fine");
    }

    @Test
    public void badBytesAreLoggedAndEndTheirConnection() throws Exception {
        Map<String, String> causes = Map.of(
                "\177\0\0\0\1ActiveMQ", "2130706436 bytes",
                "\0\0\0\12\1ActiveMQ\0", "cut short",
                "\0\0\0\16\1ActiveMQ\0\0\0\2\0", "its version is 2",
                "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "look like HTTP/1");
        for (Map.Entry<String, String> each : causes.entrySet()) {
            URI address = URI.create(url("a", ""));
            try (Socket socket = new Socket(address.getHost(), address.getPort())) {
                socket.getOutputStream().write(each.getKey().getBytes(UTF_8));
                Network.await(each.getValue(), () -> NETWORK.log(hasSidecar ? "a" : "dev").contains(each.getValue()));
            }
        }
    }
}
